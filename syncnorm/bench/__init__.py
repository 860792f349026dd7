"""`syncnorm bench`. The cases, the data files and the report need no torch; `rank` does the measuring."""
