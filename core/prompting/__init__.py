"""One representation of a prompt and all that conditions it, for sampling and scoring alike."""
