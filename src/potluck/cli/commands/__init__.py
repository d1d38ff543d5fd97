"""One file for each kind of user. A command imports what it needs when it runs, so help is quick.

A command's docstring is its help, and its entry in the manual. The first line stands in lists.
"""
