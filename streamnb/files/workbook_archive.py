"""Checks a workbook's container, and loads its sheets with calamine."""

import re
import zipfile
import zlib
from typing import Any

from streamnb import limits
from streamnb.errors import InputFileError, import_extra
from streamnb.files.input_file import BLOCK_BYTES, ZIP_MAGIC, InputFile

_WORKBOOK_PARTS = {"xl/workbook.xml", "xl/workbook.bin", "content.xml"}
_EMPTY_FORMULA_RESULT = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")
_REMEDY = "Save it again as .xlsx without a password, or as CSV."


def load_sheets(file: InputFile) -> tuple[list[Any], list[str]]:
    """Return the visible sheets that have cells, and notes on the content that is not read."""
    notes, is_ods = list[str](), False
    _check_size(file, file.stored_size)
    if file.magic.startswith(ZIP_MAGIC):
        try:
            with zipfile.ZipFile(file.path) as archive:
                notes += _check_archive(file, archive)
                is_ods = "content.xml" in archive.namelist()
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as e:
            raise InputFileError(f"{file.name} is not a readable workbook: {e}. {_REMEDY}") from e
    calamine, sheets = import_extra("python_calamine", "xlsx"), []
    try:
        with file.path.open("rb") as stream, calamine.load_workbook(stream) as workbook:
            for index, metadata in enumerate(workbook.sheets_metadata):
                if metadata.typ != calamine.SheetTypeEnum.WorkSheet:
                    continue
                sheet = workbook.get_sheet_by_index(index, load_merged_cells=not is_ods)
                if sheet.height and metadata.visible == calamine.SheetVisibleEnum.Visible:
                    sheets.append(sheet)
                elif sheet.height:
                    notes.append(f"Sheet {sheet.name!r} is hidden, and was not read.")
    except BaseException as error:  # a Rust panic is not an Exception
        is_panic = type(error).__name__ == "PanicException"
        if not (is_panic or isinstance(error, calamine.CalamineError | OSError)):
            raise
        message = f"{file.name} is not a readable workbook: {error}. {_REMEDY}"
        raise InputFileError(message) from None
    return sheets, notes


def get_merged_ranges(sheet: Any) -> list[Any]:
    """Return the first and last (row, column) of each merged cell. calamine has none for ODS."""
    calamine = import_extra("python_calamine", "xlsx")
    try:
        return list(sheet.merged_cell_ranges)
    except calamine.MergedCellsNotSupported, calamine.MergedCellsNotLoaded:
        return []


def _check_size(file: InputFile, byte_count: int) -> None:
    if byte_count > limits.MAX_WORKBOOK_BYTES:
        raise InputFileError(
            f"{file.name} has {byte_count / limits.MIB:,.0f} MiB when decompressed, and the limit"
            f" for a workbook is {limits.MAX_WORKBOOK_BYTES // limits.MIB} MiB. Save it as CSV."
        )


def _check_archive(file: InputFile, archive: zipfile.ZipFile) -> list[str]:
    """Return notes. Reading each part proves its declared size, which calamine does not check."""
    if _WORKBOOK_PARTS.isdisjoint(name.lower() for name in archive.namelist()):
        raise InputFileError(f"{file.name} is a zip archive, not a workbook. Extract its files.")
    _check_size(file, sum(part.file_size for part in archive.infolist()))
    has_uncalculated_cells = False
    for part in archive.infolist():
        with archive.open(part) as stream:
            while block := stream.read(BLOCK_BYTES):
                has_uncalculated_cells = has_uncalculated_cells or any(
                    b't="str"' not in block[block.rfind(b"<c ", 0, match.start()) : match.start()]
                    for match in _EMPTY_FORMULA_RESULT.finditer(block)
                )
    note = "Some formulas have no saved result, and were read as blank. Open and save the workbook."
    return [note] * has_uncalculated_cells
