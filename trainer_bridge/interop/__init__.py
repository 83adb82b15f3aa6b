"""Hands trajectories to other trainers: TRL, verl, slime and OpenRLHF.

What one of them cannot represent, such as an episode of several rows, is refused.
"""
