"""Other projects' schedules, with their numbers and their quirks."""
