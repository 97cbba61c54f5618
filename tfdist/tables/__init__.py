"""Users' tables of jobs and speeds, as they really save them.

`text` opens the file, `records` finds its header and has pandas split the rows, and `table` holds the columns that a
reader wants, so that every message can name a row and a column. `times` reads durations and dates. Every
problem is a `ValueError`, which `text.reading` turns into a `UserError` that names the file.

All but `text` import pandas, which is slow, so import them only where a table is about to be read.
"""
