# Keep part of the model frozen at first, so that a new head can settle.
thaw:
  _target_: harness.hooks.Thaw
  match: null  # patterns of parameter names, such as [blocks.*]; null is all but the head
  at: 20%
