"""Users' tables of jobs and speeds, as they really save them.

`text` reads the file, `records` splits it into cells, and `table` holds the columns that a reader wants, so that every
message can name a row and a column. `numbers`, `times` and `zones` parse cells. Problems are `ValueError`s, which
`text.reading` turns into a `UserError` that names the file.
"""
