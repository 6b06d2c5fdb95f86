"""Reads a CSV file or a DataFrame into named columns of numbers or categories.

pandas parses the cells. The code here applies the rules that pandas does not have,
which the manual lists under "How a table is read". A file passes through these steps:

1. ``layout`` finds the separator and the header from the first rows.
2. ``rows`` drops empty rows, and refuses those that pandas would misread in silence.
3. ``files`` calls ``pandas.read_csv``, and returns a ``table.Table``.
4. ``columns`` tells numbers from categories. ``numbers`` reads the spellings that
   pandas cannot, such as "1.234,5", with the mark that ``decimal_mark`` finds.

``formats/table.py`` then gives each column its role as label, client or feature.
"""
