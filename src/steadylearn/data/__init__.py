"""Images, labels, data sets and task streams."""
