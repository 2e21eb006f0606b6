"""The data set layouts that `steadylearn.data.search.detect_dataset` recognizes."""
