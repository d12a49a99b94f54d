import pytest
from hypothesis import given
from hypothesis import strategies as st

from hvd_rasa.errors import HvdRasaError
from hvd_rasa.frameworks.asr.data.manifest import BadClip, ManifestEntry, read_manifest

HEADER = "PATH\tDURATION\tTRANSCRIPT\n"
BODY = 'clips/é 1.wav\t1.50\tcafé au lait\n2.flac\t2\tsay "no" twice\n'
ENTRIES = [
    ManifestEntry("clips/é 1.wav", 1.5, "café au lait"),
    ManifestEntry("2.flac", 2, 'say "no" twice'),
]
CLEAN = HEADER + BODY


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.encode("utf-16"),
        ("\n" + CLEAN.replace("\n", "\n \t\n")).encode(),
        BODY.strip().encode("utf-8-sig"),
        CLEAN.lower().replace("\n", "\t\n").encode(),
        CLEAN.replace('say "no" twice', '"say ""no"" twice"').encode(),
    ],
    ids=["clean", "windows", "cr", "utf-16", "blank lines", "no header", "tabs", "quoted"],
)
def test_ordinary_variants_read_as_the_clean_file(content):
    assert [entry for _, entry in read_manifest(content, "a.tsv")] == ENTRIES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"a.wav\t1,5\thello", "'1,5' is not a positive number"),
        (b"a.wav\tnan\thello", "'nan' is not a positive number"),
        (b"a.wav\t-1\thello", "'-1' is not a positive number"),
        (b"a.wav 1.5 hello", "separated by tabs"),
        (b"a.wav\t1\tcaf\xe9", "not UTF-8"),
        (b"a.wav\t1\t" + b"a" * 200_000, "the limit is 100,000"),
    ],
    ids=["comma", "nan", "negative", "spaces", "latin-1", "long"],
)
def test_a_bad_line_is_named_even_if_it_is_the_first(line, cause):
    found = dict(read_manifest(line + b"\n\n" + BODY.encode() + line, "a.tsv"))
    assert [found[3], found[4]] == ENTRIES
    assert all(isinstance(found[n], BadClip) and cause in str(found[n]) for n in (1, 5))


@pytest.mark.parametrize(
    "header", ["PATH,DURATION,TRANSCRIPT", "PATH\tTRANSCRIPT\tDURATION", HEADER[:-1] + "\tSPEAKER"]
)
def test_other_columns_are_refused(header):
    with pytest.raises(HvdRasaError, match="a.tsv:1: expected the columns"):
        list(read_manifest(f"{header}\n{BODY}".encode(), "a.tsv"))


PIECES = st.sampled_from(["\t", "\t", "1.5", "a.wav", '"', " ", "é", "\x0c", "\u2028", "inf"])


@given(lines=st.lists(st.lists(PIECES, max_size=7).map("".join), max_size=50))
def test_no_line_is_lost_whatever_it_holds(lines):
    found = dict(read_manifest((HEADER + "\n".join(lines)).encode(), "a.tsv"))
    assert list(found) == [number for number, line in enumerate(lines, 2) if line.strip()]
