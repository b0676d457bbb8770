"""However short a file is, and wherever its first accent stands, its bytes give its text."""

import io

import charset_normalizer
import pytest

from tests.cli.test_reading import Trickle, texts

pytestmark = pytest.mark.filterwarnings("ignore:.* is read as Windows-1252")

WESTERN = [
    *(
        "é",
        "café",
        "naïve",
        "Größe",
        "Ça va?",
        "¿Qué tal?",
        "São João",
        "Æbleskiver på én gång",
        "Þú ert góður",
        "œuvre",
    ),
    *("it’s fine", "“quoted”", "wait…", "a – b — c", "• point", "«oui»", "Acme™ rocks", "© 2024", "§ 12", "a\xa0b"),
    *("£5", "5 €", "€", "20°C", "½ cup", "3×4", "±2 µm", "ÉTÉ", "déjà été", "ÄÖÜ äöü ß"),
]
OTHERS = [
    "Привет, мир",
    "こんにちは",
    "你好",
    "한국어",
    "مرحبا",
    "Γειά",
    "Zażółć",
    "Kılıç",
    "Việt",
    "ไทย",
    "🙂",
    "ok 👍🏽",
    "→",
]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
LAYOUTS = {
    "alone": lambda text: [text],
    "first": lambda text: [text, "ok", "the rest is plain"],
    "after short lines": lambda text: ["ok", "ok", text],
    "after an empty line": lambda text: ["", text],
    "in a sentence": lambda text: [f"They wrote {text} on the door.", text],
    "late": lambda text: ["plain " * 20] * 600 + [text],
}


def misread(samples, encoding, layout):
    def reads_rightly(lines, end):
        try:
            return texts("a.txt", "".join(line + end for line in lines).encode(encoding)) == lines
        except ValueError:
            return False

    return [text for text in samples if not all(reads_rightly(LAYOUTS[layout](text), end) for end in ("\n", "\r\n"))]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_texts(encoding, layout):
    assert misread(WESTERN + OTHERS * (encoding in UNICODE), encoding, layout) == []


@pytest.mark.parametrize("layout", ["after short lines", "after an empty line", "in a sentence", "late"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_wide_encodings_without_a_mark(encoding, layout):
    assert misread(WESTERN + OTHERS, encoding, layout) == []


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("Привет, как дела?", "cp1251"),
        ("Καλημέρα κόσμε", "cp1253"),
        ("今日はいい天気", "shift-jis"),
        ("今天天气很好", "gbk"),
    ],
)
def test_another_code_page_is_refused_until_it_is_named(text, encoding):
    lines = ["a plain line, as long as any in the file", text]
    content = "\n".join(lines).encode(encoding)
    with pytest.raises(ValueError, match=r"line 2: is neither UTF-8 nor Windows-1252; .* --encoding"):
        texts("a.txt", content)
    assert texts("a.txt", content, encoding=encoding) == lines


@pytest.mark.parametrize("stream", [io.BytesIO, Trickle])
def test_ascii_needs_no_verdict_and_the_rest_only_one(stream, monkeypatch):
    samples, from_bytes = [], charset_normalizer.from_bytes
    monkeypatch.setattr(charset_normalizer, "from_bytes", lambda x, **how: samples.append(x) or from_bytes(x, **how))
    plain = b"plain words\n" * 10_000
    assert len(texts("a.txt", stream(plain))) == 10_000 and not samples
    assert texts("a.txt", stream(plain + "café\n".encode() * 20_000))[10_000:] == ["café"] * 20_000
    assert [len(sample) < 1000 and b"\xc3" in sample for sample in samples] == [True]
