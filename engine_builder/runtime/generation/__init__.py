"""Generates text. Each file uses only those after it:

generator.py   takes requests from any thread
scheduler.py   admits, steps and retires them
model.py       runs a step on the device, with steps.py for its CUDA graphs
batch.py       what one step works on
cache.py       the pages of keys and values
request.py     a prompt, checked, with its progress

verify.py runs the check through `model.py`.
"""
