"""The gate for images, which training and inference share.

`gate` decides what a model's input gets, and `scaling` reads it so. An image that is taken as it is gets
exact `statistics`. One that is repaired gets robust ones from a `survey` of its sampled `sections`.
"""
