"""`rollout view`: a run folder as a web page, served on loopback or saved as one file.

It only reads the run and takes no lock, so the run may still be going. Text from a run is never treated as markup,
and the page makes no request to another address.
"""
