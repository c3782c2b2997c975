"""`tune` chooses a run's peak rate, warmup and shape, and then trains it. Start at tune.py.

search.py holds the rule, and knows nothing of folders. A `Subject` trains what the rule asks for:
configured.py does it for overrides, and scripted.py for a function that returns `fit`'s arguments.
"""
