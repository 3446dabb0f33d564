"""`POST /page/render`, which turns a model's Markdown into the chat page's HTML."""

import json
import random
from xml.etree import ElementTree

import pytest

from support import models
from support.server import serve, wait_until, write_parrot

PROSE_TAGS = """div p br h2 h3 h4 h5 h6 hr ul ol li blockquote pre code span em strong del a b i table thead tbody tr th
    td"""


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    path = tmp_path_factory.mktemp("page") / "parrot.gguf"
    write_parrot(path, models.chat_template("qwen3"), [["Hi."]])
    return path


@pytest.fixture(scope="module")
def server(parrot):
    with serve(parrot) as running:
        yield running


def render(server, text):
    """A strict XML parser reads it, so anything left open or unescaped fails."""
    response = server.fetch("/page/render", {"text": text})
    assert response.status == 200, response.text
    return ElementTree.fromstring(f"<div>{json.loads(response.text)['html'].replace('<br>', '<br/>')}</div>")


def texts(tree, tag):
    return ["".join(node.itertext()).strip() for node in tree.iterfind(f".//{tag}")]


@pytest.mark.parametrize(
    "text",
    [
        "2*3*4 and a*b*c and (1+2)*(3+4)*5",
        "x**2 + y**2",
        "snake_case_name in pkg/__init__.py",
        "1~2 or 3~4, and ~5~",
        "$5 and $10",
        "from $5-$10, or 5 $ and 10 $",
        "$HOME/$USER and $a,$b",
        "Vec<String> and <b>bold</b> & <!-- this -->",
        "<div>\n*as written* $x\n</div>",
        "[a](javascript:alert(1)) and <javascript:alert(1)>",
        "[1]: https://example.test/source",
        r"\( \nosuchcommand{a_1} * b_2 * \{ \)",
        r"\[ a_1 \\ \{ b_2 \, and then the answer is cut",
        "$" + "{" * 33 + "x" + "}" * 33 + "$",
    ],
)
def test_text_stays_as_written(server, text):
    tree = render(server, text)
    assert "".join(tree.itertext()).strip() == text
    assert {node.tag for node in tree.iter()} <= {"div", "p", "span", "a"}


@pytest.mark.parametrize(
    ("text", "tag", "expected"),
    [
        ("_italic_ and *this*", "em", ["italic", "this"]),
        ("**R**ed, __b__, **2*3** and 这是**重点**吗", "strong", ["R", "b", "2*3", "重点"]),
        ("~~gone~~", "del", ["gone"]),
        ("- [x] a\n- [ ] b", "li", ["☑ a", "☐ b"]),
        ("`$x$ \\(y\\)` costs $5, or `$y`", "code", [r"$x$ \(y\)", "$y"]),
        ("````\n```py\n$a$\n```\n````", "pre", ["```py\n$a$\n```"]),
        ("```markdown\n# A\n```py\nb\n```\nc\n```\nafter", "pre", ["# A\n```py\nb\n```\nc"]),
        ("```sh\r\na\r\n```\r\n```nosuch\nb <", "pre", ["a", "b <"]),
        ("```python\nreturn 1\n```", "span[@class='hl-keyword hl-control hl-flow hl-return hl-python']", ["return"]),
        ("| a | b |\n|-|-|\n| $|x|$ | 1<br>2 |\n| 3 | 4 | 5 |\n| 6 |", "td", ["|x|", "12", "3", "4", "5", "6", ""]),
        (r"$a_1$, \(b_2\), $ c_3 $ and the $n_4$th", "msub", ["a1", "b2", "c3", "n4"]),
        ("$$a$$ and\n\\[\nb\n=\n- c\n\\]\n```math\nd\n```", "math[@display='block']", ["a", "b=−c", "d"]),
        ("> $$\n> a\n> $$\n\n1. b\n   \\[\n   c\n   \\]", "math", ["a", "c"]),
        ("\\begin{pmatrix} 1 & 2 \\\\\n 3 & 4 \\end{pmatrix}", "mtd", ["1", "2", "3", "4"]),
        (r"$$\begin{split} a &= b \end{split}$$", "mtd", ["a", "=b"]),
        (r"$\boxed{42}$", "mrow[@class='boxed']", ["42"]),
        (r"$\textcolor{red}{a} \mbox{b} \sum_{\substack{c \\ d}}$", "math", ["ab∑cd"]),
        (r"$\text{<b>\&lt;}$", "mtext", ["<b>&lt;"]),
        ("$a$ &#xFDD0;0&#xFDD0;", "math", ["a"]),
    ],
)
def test_formatting(server, text, tag, expected):
    assert texts(render(server, text), tag) == expected


def test_links(server):
    url = "https://example.test/wiki/Rust_(language)?$a=$b"
    tree = render(server, f"[a]({url}) (see {url}). ![b]({url}) ![]({url}) [c][1]\n\n[1]: {url}")
    assert [link.get("href") for link in tree.iter("a")] == [url] * 5
    assert texts(tree, "a") == ["a", url, "b", url, "c"]


def test_fuzzed_text_gives_only_known_elements(server):
    marks = r"""$ $$ \( \) \[ \] { } \text{ \frac \label{ \tag{ \color{ \begin{align} \end{align} ^ _ * ** ~ ` ``` md js
        | - > < " ' & &#xFDD0; \ [ ] ( ) ![ ]( ]: http://a.test/ javascript: <script> onload= é 0 x"""
    pieces = [*marks.split(), "\n", "\n", "\n\n", " ", " ", "\r", "\t", "\n|-|-|\n", "\ufdd0"]
    generator = random.Random(0)
    for _ in range(1000):
        for node in render(server, "".join(generator.choices(pieces, k=30))).iter():
            assert node.tag in PROSE_TAGS.split() or node.tag.startswith("m")
            assert node.get("href", "http").startswith(("http", "mailto:"))
            assert not any(name.startswith("on") for name in node.attrib)


def test_limits(server):
    for body, complaint in [
        ({"text": "a" * (256 << 10)}, "256 KiB"),
        ({"text": ">" * 10_000}, "32 levels"),
        ({"text": 1}, "expected a string"),
    ]:
        response = server.fetch("/page/render", body)
        assert response.status == 400
        assert complaint in response.text
    # The deepest recursion that fits in a formula.
    for command in r"\sqrt", r"\bf", r"\left(", r"\hat", r"\not", r"\boxed", r"\pmod", "x^":
        assert server.fetch("/page/render", {"text": f"$${command * (4090 // len(command))} x$$"}).status == 200
    for code in "a = 1; " * 100, "a = 1\n" * 20_000:
        tree = render(server, f"```js\n{code}\n```")
        assert (texts(tree, "code"), texts(tree, "span")) == ([code.strip()], [])


def test_it_needs_the_key_and_only_failures_are_logged(parrot):
    with serve(parrot, "--api-key", "sesame", key="sesame", logs=True) as server:
        assert server.fetch("/page/render", {"text": "a"}, {"x-api-key": "sesame"}).status == 200
        assert "script-src 'self'" in server.fetch("/").headers["content-security-policy"]
        assert server.fetch("/page/storage.js").status == 200
        assert server.fetch("/page/render", {"text": "a"}).status == 401
        wait_until(lambda: "/page/render 401" in "".join(server.log))
        metrics = server.fetch("/metrics", headers={"x-api-key": "sesame"}).text
    # The list of models, and the page.
    assert 'packwise_responses_total{status="200"} 2\n' in metrics
    assert "".join(server.log).count("/page/") == 1
