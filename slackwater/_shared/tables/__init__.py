"""Tables in and out.

`opening` gives every kind of table one interface, and `prompts` makes a request of each row.
`answers` turns results into columns, which the table joins to itself or `saving` writes to a file,
once `fingerprint` or `matching` has shown that its rows are those that were sent.
No table library is imported until a table of its kind turns up.
"""
