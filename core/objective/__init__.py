"""From a step's batches and their terms to the loss, the logs and the evaluation figures."""
