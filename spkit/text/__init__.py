"""Text in and out: the numbers and flags that people type, the tables that they save, and those that spkit shows."""
