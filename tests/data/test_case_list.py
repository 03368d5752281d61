import pytest

from segtrial.data.layouts import find_cases
from segtrial.data.splits import split_cases
from segtrial.errors import FileError, InputError
from segtrial.settings import Settings
from tests.support import blob, messages, save, survey, write_cases

ROWS = [f"images/case{i}.nii.gz,labels/case{i}.nii.gz,Zoë{i // 2}" for i in range(10)]
TEXT = "\n".join(["image,label,subject", *ROWS, "images/case10.nii.gz,,Zoë0", ""])
FORMS = {
    "excel": lambda text: text.replace(",", ";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": lambda text: text.replace(",", "\t").encode("utf-16"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "old mac": lambda text: text.replace("\n", "\r").encode(),
    "sep line": lambda text: ("sep=;\n" + text.replace(",", ";")).encode(),
    "title": lambda text: ("Image list, 2026,\n,,\n" + text).encode(),
    "headings": lambda text: text.replace("image,label,subject", " Image Path ,MASK,Patient_ID").encode(),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n").encode(),
    "backslashes": lambda text: text.replace("/", "\\").encode(),
    "letter case": lambda text: text.replace("images/", "Images/").encode(),
    "quoted": lambda text: "\n".join('"' + row.replace(",", '", "') + '"' for row in text.split()).encode(),
    "index column": lambda text: "\n".join(f"{i or ''},{row}," for i, row in enumerate(text.split())).encode(),
    "decomposed accents": lambda text: text.replace("ë", "e\u0308", 1).encode(),
    "not available": lambda text: text.replace(",,", ",N/A,").encode(),
}


@pytest.fixture
def case_list(data):
    (write_cases(data, 11) / "cases.csv").write_text(TEXT, encoding="utf-8")
    return data / "cases.csv"


@pytest.mark.parametrize("form", FORMS)
def test_a_list_reads_the_same_however_it_was_saved(case_list, form):
    expected = find_cases(case_list)
    assert (len(expected.cases), expected.errors) == (11, ())
    case_list.write_bytes(FORMS[form](TEXT))
    assert find_cases(case_list) == expected


def test_subjects_never_straddle_a_split(case_list, workspace):
    found = survey(case_list, workspace)
    for fold in range(5):
        split = split_cases(found, Settings(fold=fold), workspace)
        held_out = {case.case.subject for case in split.validation}
        assert (len(held_out), len(split.validation)) == (1, 2)
        assert not held_out & {case.case.subject for case in split.labelled + split.unlabelled}


def with_splits(case_list, splits):
    rows = [f"{row},{split}" for row, split in zip(ROWS, splits, strict=True)]
    case_list.write_text("\n".join(["image,label,subject,split", *rows]), encoding="utf-8")


def test_a_split_column_is_obeyed_and_test_cases_are_never_trained_on(case_list, workspace):
    with_splits(case_list, ["Train"] * 6 + ["VAL", "validation", "test", "test"])
    found = survey(case_list, workspace)
    names = split_cases(found, Settings(), workspace).names()
    assert (len(names["labelled"]), names["validation"], names["unlabelled"]) == (6, ["case6", "case7"], [])
    assert len(split_cases(found, Settings(fold="all"), workspace).labelled) == 8


def test_a_split_column_that_parts_a_subject_is_refused(case_list):
    with_splits(case_list, ["train"] * 8 + ["maybe", "val"])
    assert "line 10 has the split 'maybe'" in messages(find_cases(case_list).errors)
    with_splits(case_list, ["train"] * 9 + ["val"])
    assert "subject of case9 in both train and val" in messages(find_cases(case_list).errors)


def test_scans_of_one_file_name_are_told_apart_by_their_folders(data):
    for index in range(3):
        save(data / f"p{index}" / "ct.nii", blob(index)[0])
    (data / "cases.csv").write_text("image\np0/ct.nii\np1/ct.nii\np2/ct.nii")
    assert [case.name for case in find_cases(data / "cases.csv").cases] == ["p0_ct", "p1_ct", "p2_ct"]


@pytest.mark.parametrize(("header", "message"), [("a,b", "no `image` column"), ("image,label,mask", "more than one")])
def test_an_unclear_header_is_refused(case_list, header, message):
    case_list.write_text(header + "\n" + ROWS[0], encoding="utf-8")
    with pytest.raises(FileError, match=message):
        find_cases(case_list)


def test_fold_numbers_are_the_lists_own(case_list, workspace):
    with_splits(case_list, [1, 1, 2, 2, 3, 3, 4, 4, 5, 5])
    found = survey(case_list, workspace)
    assert split_cases(found, Settings(fold=1), workspace).names()["validation"] == ["case0", "case1"]
    with pytest.raises(InputError, match="Give --fold 1, 2, 3, 4, 5 or all"):
        split_cases(found, Settings(), workspace)


def test_a_column_that_may_be_misnamed_is_pointed_out(case_list):
    case_list.write_text(TEXT.replace("subject", "person"), encoding="utf-8")
    assert "no subject or split column, and person went unused" in messages(find_cases(case_list).warnings)
