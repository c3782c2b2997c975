"""Read other trainers' logs, for a forecast or as a rates file. Nothing here imports torch.

In the order of the work:

- `locate` finds the files of each run in a folder.
- `reading` hands them to `csv_file`, `json_file` or `event_files`, which each give a `table`.
  `trainer` adds what is known of transformers' Trainer, and `lightning` of Lightning.
- `resumed` joins the logs of a run that went on in a new file.
- `columns` chooses the columns of steps and rates, by their `names` or as the user says.
- `series` pairs a column's values with their steps, which `numbers` parses.
- `warmup` fills in the start of a schedule that was logged only now and then.

These modules raise ValueError with a cause, which `reading` turns into a refusal of the file.
"""
