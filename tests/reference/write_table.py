"""Writes rows as other people's tools would: `write_table.py FOLDER` turns each NAME.jsonl into Parquet and CSV."""

import csv
import json
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

for path in Path(sys.argv[1]).glob("*.jsonl"):
    rows = [json.loads(line) for line in path.read_text(encoding="utf-8").split("\n") if line]
    if not rows:
        continue
    table = pa.Table.from_struct_array(pa.array(rows))
    pq.write_table(table, path.with_suffix(".parquet"), compression="snappy")
    pq.write_table(table, path.with_suffix(".zstd.parquet"), compression="zstd", row_group_size=1)
    with path.with_suffix(".csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, table.column_names)
        writer.writeheader()
        for row in rows:
            writer.writerow({key: json.dumps(v) if isinstance(v, list | dict) else v for key, v in row.items()})
        writer.writerow({})
