"""Tabular data: CSV, Parquet and DataFrames are read into a `Table`, which is then converted to a `Split`.

Import this package lazily: it imports PyArrow, which is slow.
"""

from jaxdigits.data.tabular.column_roles import convert_table
from jaxdigits.data.tabular.csv_reader import read_csv
from jaxdigits.data.tabular.image_labels import join_image_labels
from jaxdigits.data.tabular.table import Table, read_parquet
