"""Turns a table, list or workbook into text."""

import codecs
import csv
import io

from dgjax.errors import DataError

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_TO_TRY = (
    "cp1252 (Western European), cp932 (Japanese Shift-JIS), gbk (Chinese), cp949 (Korean), cp1251 (Cyrillic) "
    "or utf-16-le"
)


def read_text(file: str, encoding: str, limit: int = -1) -> str:
    """With a `limit`, only the lines that start within that many bytes, whatever their encoding."""
    if file.lower().endswith(WORKBOOK_SUFFIXES):
        return _first_sheet(file)
    try:
        with open(file, "rb") as opened:
            content = opened.read(limit) + opened.readline(limit)
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from error
    marked = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = encoding or ("utf-16" if marked else "utf-8")
    try:
        text = content.decode(encoding, "strict" if limit < 0 else "replace")
        if limit < 0 and text.strip("\0").count("\0") > len(text) / 10:  # as UTF-16 without its mark gives
            raise UnicodeError("it is full of zero bytes")
    except UnicodeError as error:
        raise DataError(
            f"{file} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding with "
            f"--encoding (in training, --config.data.encoding). Try {_TO_TRY}."
        ) from error
    return text.replace("\0", "").replace("\x1a", "")  # padding


def _first_sheet(file: str) -> str:
    """As CSV, with a line for each row."""
    import python_calamine as calamine

    try:
        with calamine.CalamineWorkbook.from_path(file) as workbook:
            shown = [s for s in workbook.sheets_metadata if s.visible == calamine.SheetVisibleEnum.Visible]
            sheet = workbook.get_sheet_by_name(shown[0].name, load_merged_cells=False)
            rows = sheet.to_python(skip_empty_area=False)
    except (calamine.CalamineError, OSError, IndexError) as error:
        raise DataError(f"Cannot read {file} as a workbook: {error}. Save its sheet as CSV.") from error
    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(int(c) if isinstance(c, float) and c.is_integer() else c for c in row)
    return text.getvalue()
