"""The protocols in which clients split their inputs between several servers."""
