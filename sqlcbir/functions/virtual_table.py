"""Table-valued functions, such as `cbir_search(features, k)`, implemented with apsw's virtual table protocol.

They are eponymous-only: a stored virtual table would prevent clients without this module from opening the file.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import apsw

from sqlcbir.errors import OptionError
from sqlcbir.functions.signatures import SqlValue

INNOCUOUS, DIRECT_ONLY = apsw.SQLITE_INNOCUOUS, apsw.SQLITE_DIRECTONLY


@dataclass(frozen=True)
class FunctionTable:
    """Both the virtual table module and its only table. `fetch_rows` takes the `arguments`; the last is optional."""

    name: str
    arguments: Sequence[str]
    columns: Sequence[str]
    fetch_rows: Callable[..., Sequence[Mapping[str, Any]]]
    hidden_columns: Sequence[str] = ()  # Additional columns, which `SELECT *` omits.

    def Connect(self, connection: apsw.Connection, *names: str) -> tuple[str, FunctionTable]:
        """Return the table's schema, in which each argument is a hidden column, and the table object."""
        connection.vtab_config(apsw.SQLITE_VTAB_DIRECTONLY)
        columns = [*self.columns, *(f"cbir_{name} HIDDEN" for name in self.arguments)]
        columns += [f'"{name}" HIDDEN' for name in self.hidden_columns]
        return f"CREATE TABLE x({', '.join(columns)})", self

    def BestIndexObject(self, plan: apsw.IndexInfo) -> bool:
        """Accept `plan` only if every argument has a usable constraint, as in the inner loop of a join."""
        argument_constraints = {}
        for constraint_index in range(plan.nConstraint):
            argument_index = plan.get_aConstraint_iColumn(constraint_index) - len(self.columns)
            if (
                0 <= argument_index < len(self.arguments)
                and plan.get_aConstraint_op(constraint_index) == apsw.SQLITE_INDEX_CONSTRAINT_EQ
            ):
                if not plan.get_aConstraint_usable(constraint_index):
                    return False
                argument_constraints[argument_index] = constraint_index
        if not set(range(len(self.arguments) - 1)) <= argument_constraints.keys():
            usages = (f"{self.name}({', '.join(names)})" for names in (self.arguments[:-1], self.arguments))
            raise OptionError(f"Missing argument. Expected {' or '.join(usages)}.")
        for argument_index, constraint_index in argument_constraints.items():
            plan.set_aConstraintUsage_argvIndex(constraint_index, argument_index + 1)
            plan.set_aConstraintUsage_omit(constraint_index, True)
        # With a high cost and few rows, the planner runs the search once, as the outer loop of a join.
        plan.estimatedCost, plan.estimatedRows = 1e6, 20
        return True

    def Open(self) -> _FunctionTableCursor:
        return _FunctionTableCursor(self)

    def Disconnect(self) -> None:
        pass


class _FunctionTableCursor:
    """Iterates over the rows of one call. Dictionaries and lists are returned as JSON."""

    def __init__(self, table: FunctionTable) -> None:
        self._table, self._column_names = table, [*table.columns, *table.arguments, *table.hidden_columns]

    def Filter(self, index_number: int, index_name: str | None, arguments: tuple[SqlValue, ...]) -> None:
        self._arguments = (*arguments, None)
        self._rows, self._row_index = self._table.fetch_rows(*arguments), 0

    def Eof(self) -> bool:
        return self._row_index >= len(self._rows)

    def Next(self) -> None:
        self._row_index += 1

    def Rowid(self) -> int:
        return self._row_index + 1

    def Column(self, column_index: int) -> Any:
        table = self._table
        if 0 <= (argument_index := column_index - len(table.columns)) < len(table.arguments):
            return self._arguments[argument_index]
        value = self._rows[self._row_index].get(self._column_names[column_index])
        return json.dumps(value, default=bytes.hex) if isinstance(value, dict | list) else value

    def Close(self) -> None:
        pass
