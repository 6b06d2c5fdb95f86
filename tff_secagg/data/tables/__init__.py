"""Reads table files and DataFrames into named columns of numbers or categories.

pandas parses the cells. The code here applies the rules that pandas does not have,
which the manual lists under "How a table is read". A file passes through these steps:

1. ``opening`` asks ``file_formats`` what it is. ``binary`` reads all that is not text,
   and turns a workbook's sheet into text.
2. ``layout`` finds the separator and the header from the first rows.
3. ``rows`` drops empty rows, and refuses those that pandas would misread in silence.
4. ``files`` calls ``pandas.read_csv``, and returns a ``table.Table``.
5. ``stack`` matches the columns of several sites' tables, and finds the label.
6. ``kinds`` tells numbers from categories, and ``columns`` reads them. ``numbers``
   reads the spellings that pandas cannot, such as "1.234,5", with the mark that
   ``decimal_mark`` finds. ``odd_rows`` refuses totals and second headers.

``formats/table.py`` then makes the examples.
"""
