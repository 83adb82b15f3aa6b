"""The trainer's workers on Ray nodes: where they run, how they meet, and how files reach them."""
