"""What an operator is, and what all operators and backends agree on.

Nothing here names an operator or imports a framework. Sizes may be a framework's symbolic integers.
"""
