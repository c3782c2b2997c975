# Fall in a straight line from optimizer.lr.
_target_: harness.schedules.Linear
warmup_steps: ${if_pretrained:10%,0}  # 10% for a pretrained model, and otherwise none
interval: step
offset: 0
decay_steps: null  # after warmup; null is the rest of the run
final_ratio: 0.0
