"""One module for each kind of data that `load` turns into `Examples`."""
