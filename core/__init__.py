"""The mechanisms that the trainers own. They are private, and only those in `upstream` know a trainer."""
