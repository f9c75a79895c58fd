"""What shmstage knows of other libraries' pure calls, which it serves from a cache while a dataset is being read.

reading.py says when that is, and hooks.py puts the replacements in place. Each other file has one library's calls. None
imports its library: it is handed the module once the program has imported that.
"""
