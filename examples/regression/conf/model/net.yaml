_target_: waves.Net
width: 32
