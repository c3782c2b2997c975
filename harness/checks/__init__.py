"""All that looks into the user's code, and the checks that come before training."""
