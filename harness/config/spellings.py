"""What other tools call our keys and options, for the hint in a refusal."""

from __future__ import annotations

from collections.abc import Collection

from harness.errors import InputError, suggest

# Options that come with a plugin of Hydra's, and the extra that installs it.
_EXTRAS = {
    "hydra/launcher/ray": "ray",
    "hydra/launcher/ray_aws": "ray",
    "hydra/launcher/submitit_local": "slurm",
    "hydra/launcher/submitit_slurm": "slurm",
    "hydra/sweeper/optuna": "optuna",
}
_KEYS = {
    "scheduler.warmup_steps": "warmup num_warmup_steps warm_up_steps lr_warmup_steps warmup_iters "
    "warmup_updates warmup_epochs warmup_ratio warmup_t pct_start t_warmup",
    "scheduler.decay_steps": (
        "t_max total_iters max_decay_steps num_decay_steps lr_decay_iters t_initial"
    ),
    "scheduler.cooldown_steps": "num_decay_steps decay_steps",
    "scheduler.total_steps": "num_training_steps t_max total_iters",
    "scheduler.final_ratio": (
        "eta_min min_lr lr_min end_factor lr_decay_ratio min_lr_ratio min_lr_rate alpha_f"
    ),
    "scheduler.period": "t_0",
    "scheduler.period_mult": "t_mult",
    "scheduler.offset": "last_epoch start_epoch",
    "scheduler.dim": "d_model dim_embed model_size decoder_dim",
    "scheduler.vqvae_steps": "num_vqvae_training_steps",
    "scheduler.f_min": "lr_min",
    "scheduler.f_max": "lr_max",
    "scheduler.f_start": "lr_start",
    "scheduler.peak": "max_lr peak_lr",
    "optimizer.lr": "lr learning_rate max_lr peak_lr peak base_lr",
    "optimizer.weight_decay": "wd",
    "trainer.duration": "max_epochs max_steps epochs num_epochs num_train_epochs steps max_iters "
    "num_training_steps total_steps max_duration t_max",
    "trainer.grad_clip": "gradient_clip_val max_grad_norm clip_grad_norm",
    "trainer.micro_batch_size": "accumulate_grad_batches gradient_accumulation_steps",
    "trainer.eval_every": "val_check_interval check_val_every_n_epoch eval_steps",
    "trainer.checkpoint_every": "save_steps",
    "trainer.device": "accelerator devices gpus",
    "model.pretrained": "weights",
    "model.name": "model_name model_name_or_path pretrained_model_name_or_path arch",
    "model.lora.r": "rank lora_r lora_rank",
    "model.lora.alpha": "lora_alpha",
    "model.lora.dropout": "lora_dropout",
    "data.max_length": "max_seq_length seq_len block_size context",
    "data.context": "max_seq_length seq_len block_size max_length",
    "data.workers": "num_workers",
    "data.path": "root data_dir",
    "hooks.progress.seconds": "verbosity_interval",
}
_UNITS = {
    "epochs": "Epochs are written like 10ep.",
    "ratio": "A share of the run is written like 5%.",
    "pct_start": "A share of the run is written like 30%.",
}

_SCHEDULERS = {
    "cosine": "cosineannealinglr cosineannealing cosinewithwarmup warmupcosine cosinedecay",
    "cosine_restarts": "cosineannealingwarmrestarts cosinewithrestarts sgdr",
    "linear": "linearlr linearwithwarmup warmuplinear",
    "constant": "constantlr constantwithwarmup none null",
    "plateau": "reducelronplateau reduceonplateau",
    "one_cycle": "onecyclelr 1cycle",
    "step": "steplr",
    "chain": "sequentiallr sequential",
    "product": "chainedscheduler",
    "wsd": "warmupstabledecay trapezoid trapezoidal",
    "inverse_sqrt": "rsqrt invsqrt",
    "torch": "cycliclr cyclic lambdalr",
}


def unknown_key(key: str, known: Collection[str]) -> InputError:
    """A refusal that offers the nearest of the `known` dotted keys."""
    section, _, name = key.lower().rpartition(".")
    if key == "data.path":
        return InputError(
            key, "this data takes none. Choose data=image_folder, arrays, text, jsonl or tokens"
        )
    same = [k for k, names in _KEYS.items() if name in names.split() and k in known]
    same += [k for k in known if k.rpartition(".")[2] == name]
    if same:
        unit = next((f" {text}" for end, text in _UNITS.items() if name.endswith(end)), "")
        if same[0] == "scheduler.final_ratio":
            unit = " It is a share of the peak."
        return InputError(key, f"unknown key. Did you mean {same[0]}?{unit}")
    if section.startswith("hooks.") and not any(k.startswith(f"{section}.") for k in known):
        return InputError(key, f"there is no such hook. To add a built-in one: hooks={section[6:]}")
    start = f"{section}." if any(k.startswith(f"{section}.") for k in known) else ""
    beside = [k.removeprefix(start) for k in known if k.startswith(start) and not k.endswith("_")]
    if not start and not section:
        beside = sorted({k.partition(".")[0] for k in known})
    hint = suggest(key.removeprefix(start), beside).replace("mean ", f"mean {start}")
    return InputError(key, "unknown key." + (f" {hint}" if len(hint) < 300 else ""))


def unknown_option(group: str, name: str, options: Collection[str]) -> InputError:
    if extra := _EXTRAS.get(f"{group}/{name}"):
        return InputError(group, f"needs Hydra's {name} plugin: pip install 'lr-harness[{extra}]'")
    plain = name.lower().replace("_", "").replace("-", "")
    same = [
        k for k, names in _SCHEDULERS.items() if group == "scheduler" and plain in names.split()
    ]
    hint = f"Did you mean {same[0]}?" if same else suggest(name, options)
    if hint.startswith("Choose"):
        hint += f" One of your own is {group}/{name}.yaml, in the folder that --config-dir names."
    return InputError(group, f"there is no option {name}. {hint}")
