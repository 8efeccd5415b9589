"""From a Hub id or a folder to a model: the files, the weights, and what is refused."""
