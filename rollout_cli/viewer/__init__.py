"""`rollout view`: a run folder as a web page, served or in one file."""
