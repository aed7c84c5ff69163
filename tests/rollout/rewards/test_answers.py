"""The `math` reward. Each case is a reply, the references that it meets, and those that it must not meet."""

import re
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollout.rewards import bounded, builtin
from rollout.rewards.answers import extraction
from rollout.rewards.answers.comparison import is_right

THINKING = [
    (r"<think>Try \boxed{11}. That fails.</think> We get 14.", ["14"], ["11"]),
    (r"Try \boxed{11}.</think>We get 14.", ["14"], ["11"]),
    (r"<think>Try \boxed{11} and check", [], ["11"]),
    (r"<think>\boxed{11}</think>", [], ["11"]),
    (r"<think>a</think>\boxed{3}<think>or \boxed{11}", ["3"], ["11"]),
    (r"<thinking>\boxed{11}</thinking> 14", ["14"], ["11"]),
    (r"[THINK]\boxed{11}[/THINK]14", ["14"], ["11"]),
    (r"<|channel|>analysis<|message|>\boxed{11}<|end|><|channel|>final<|message|>14", ["14"], ["11"]),
    (r"<|channel|>analysis<|message|>\boxed{11}", [], ["11"]),
]
MARKS = [
    (r"\fbox{\frac{\pi}{5}}", [r"\pi/5"], ["5"]),
    (r"\boxed{\boxed{12}}", ["12"], []),
    (r"So \boxed{12", [], ["12"]),
    (r"We had 3, so \boxed{\frac{1}{2}", [], ["2", "3", "1/2"]),
    (r"<answer>\sqrt{11}</answer>", [r"\sqrt{11}"], ["11"]),
    ("<answer>\nShe pays $\\boxed{12}$ for 3.\n</answer>", ["12"], ["3"]),
    ("<answer>She pays 12 dollars.</answer> That took 3 steps.", ["12"], ["3"]),
    (r"<answer>5</answer> Wait, it is \boxed{6}", ["6"], ["5"]),
    (r"\boxed{6} <answer>6</answer>", ["6"], []),
    ("I will use <answer> </answer> tags. <answer>6", ["6"], []),
    ("Answer: $3^{4}$", ["81"], ["4", "3"]),
    (r"**Final Answer:** \frac{\pi}{3}", [r"\frac\pi3"], ["3"]),
    ("The answer is 18. I checked it 2 times.", ["18"], ["2"]),
    ("The answer is 18. Wait, it is 20.", ["20"], ["18"]),
    ("Answer:\n16 - 3 = 13\n13 * 2 = 26", ["26"], ["13"]),
    ("Answer: Tom has 3 bags, so he has 12 pears.", ["12"], ["3"]),
    ("The answer is simple. She has 12.", ["12"], []),
    ("The answer is yes.", ["Yes"], ["no"]),
    ("#### 1. Count the eggs\nThere are 12.", ["12"], ["1"]),
    ("#### 12<|im_end|>", ["12"], []),
    (r"$\boxed 9$ in 2 steps", ["9", r"It is $\boxed 9$."], ["2"]),
    ('{"answer": "72", "confidence": 1}', ["72"], ["1"]),
    ("Answer: <72>", ["72"], []),
    ("Answer: 72 (6 boxes of 12)", ["72"], ["12"]),
    ("Answer: 72 (or maybe 73)", [], ["72", "73"]),
    ("The answer is 72! ✅", ["72"], []),
]
SEVERAL = [
    (r"They are \boxed{2} and \boxed{7}.", ["2, 7", "7,2", r"\{2,7\}"], ["2", "7"]),
    (r"$x_1 = \boxed{2}$, $x_2 = \boxed{7}$", ["2, 7"], ["7"]),
    ("\\[\\boxed{2}\\]\n\n\\[\\boxed{7}\\]", ["2, 7"], ["7"]),
    (r"It is \boxed{2} cm, or it could be \boxed{7} cm", [], ["2", "7"]),
    (r"The least is \boxed{2} and the most is \boxed{7}.", ["2, 7"], ["7"]),
    (r"She has \boxed{2} bags, so she has \boxed{7} pears.", ["7"], ["2", "2, 7"]),
    (r"\boxed{7} \boxed{7}", ["7"], []),
    (r"\boxed{0.5} or \boxed{\frac12}", ["1/2"], []),
    (r"\boxed{2} \boxed{700}", [], ["2700", "700"]),
    ("<answer>2</answer><answer>7</answer>", [], ["2", "7"]),
    (r"\boxed{7}", [r"$\boxed{2}$ fails. So $\boxed{7}$."], [r"$\boxed{2}$ or $\boxed{7}$"]),
    (r"\boxed{x=2 \text{ or } x=7}", ["2, 7", r"$x=\boxed{7}$ or $x=\boxed{2}$"], ["2", "7"]),
    (r"\boxed{2 \text{ or 7}}", [], ["2", "7"]),
    (r"\boxed{2 \text{ (or maybe seven)}}", [], ["2", "7"]),
    (r"\boxed{2 \text{final answer is 7. I hope}}", [], ["2", "7"]),
    (r"\boxed{2 7}", [], ["2", "7", "9", "27"]),
    (r"\boxed{2=7}", [], ["2", "7"]),
    (r"\boxed{\pm 7}", ["7, -7"], ["7", "-7"]),
    ("The answer is 2 or 7.", [], ["2", "7"]),
    ("She has 2 or maybe 7 pears.", [], ["2", "7"]),
    ("It is not 7", [], ["7"]),
    ("It is between 2 and 7.", [], ["2", "7"]),
    ("Option 1: \\boxed{2}\nOption 2: \\boxed{7}", [], ["2", "7"]),
    ("She saves 0.6 or 60%", ["60"], []),
]
PROSE = [
    (r"So the side is \sqrt{11} long.", [r"\sqrt{11}"], ["11"]),
    (r"So the area is $3\pi$.", [r"3\pi"], ["3"]),
    ("So the area is 3π.", [r"3\pi"], ["3"]),
    ("There are 2^6 ways.", ["64"], ["6"]),
    (r"We get \(2x + 1\).", ["1+2x"], ["1"]),
    ("We get 2x + 1", [], ["1"]),
    ("So we need x < 5", [], ["5"]),
    ("We get 2x.", [], ["2"]),
    ("She pays $5 for tea and $12 in all.", ["12"], ["5"]),
    (r"\[ \text{Total} = 9 \text{ eggs} \times 2 = 18 \text{ dollars} \]", ["18"], ["2"]),
    (r"So \(\frac{100}{3} \approx 33\) boxes.", ["33"], ["3"]),
    ("So 18 is the value of $x$.", ["18"], ["x"]),
    ("She needs 2 1/2 cups.", ["2.5"], ["1/2"]),
    ("It ends at 4:30.", ["4:30"], ["30"]),
    ("The rope is 5m long.", ["5"], []),
    ("She is *12* years old!", ["12"], []),
    ("It weighs 1.6 x 10^-19 kg.", ["1.6e-19"], ["-19", "1e-19"]),
    ("It weighs 1.6 \N{MULTIPLICATION SIGN} 10⁻¹⁹ kg.", ["1.6e-19"], ["1e-19"]),
    (r"As 2 > 1, the angle is $\pi$.", [r"\pi", r"For 4 sides we get $\pi$."], ["1"]),
    ("So far she has 300 + 240 + 4", [], ["4"]),
    ("In all:\n* 18 pears", ["18"], []),
    ("It changed by +5", ["5"], []),
    ("It isn't 7", [], ["7"]),
    ("x^2+1", ["1+x^2"], ["1"]),
]
NUMBERS = [
    (r"\boxed{42}", ["042", 42, 42.0, "42.00", "#### 42", "$42$", "x = 42"], [42.5, "420", "-42"]),
    (r"\boxed{1,\!234}", ["#### 1,234", "1{,}234", r"1\,234", "1 234"], ["234", "1, 234"]),
    (r"\boxed{\frac{1,000}{3}}", ["1000/3"], []),
    (r"\boxed{(1,234)}", ["(1, 234)"], ["1234"]),
    (r"\boxed{3e-20}", [3e-20, r"3 \times 10^{-20}"], ["0", "4e-20", 3e-21]),
    (r"\boxed{0}", ["0.0", "-0"], ["1e-9", r"\frac{1}{2^{99}}", "0.0000001"]),
    (r"\boxed{(0.0000001, 5)}", ["(10^{-7}, 5)"], ["(0.0000002, 5)"]),
    (r"\boxed{\frac{1}{5^{60}}}", ["5^{-60}"], [r"\frac{1}{5^{61}}"]),
    (r"\boxed{\frac{1}{900!}}", [], [r"\frac{1}{901!}"]),
    (r"\boxed{e^{-80}}", [], ["e^{-81}"]),
    (r"\boxed{10^{400}+1}", [], ["10^{400}"]),
    (r"\boxed{100000000000000000000000}", [1e23, 10**23, "10^{23}"], [10**23 + 1]),
    (r"\boxed{0.333333}", ["1/3", 1 / 3], ["0.33", "0.333334"]),
    (r"\boxed{0.33}", [], ["1/3"]),
    (r"\boxed{\frac23}", [2 / 3, "0.666667", r"0.\overline{6}"], ["0.67", "0.6"]),
    (r"\boxed{3.141593}", [r"\pi"], ["3.14", "22/7"]),
    (r"\boxed{0.9999999}", [], ["1"]),
    (r"\boxed{18.0000001}", [], ["18"]),
    (r"\boxed{0.3}", [0.1 + 0.2], []),
    (r"\boxed{0.1\overline{6}}", ["1/6"], ["0.16"]),
    (r"\boxed{2\frac{1}{2}}", ["2.5", "2 1/2"], ["1"]),
    (r"\boxed{2(3)}", [], ["5"]),
    (r"\boxed{52_8}", ["52_{8}"], ["52_6", "52"]),
    (r"\boxed{52}", ["52_8"], []),
    (r"\boxed{2:15}", ["2:15 pm"], ["4:30"]),
    (r"\boxed{3:4}", ["3/4"], ["4:3"]),
    (r"\boxed{1:2:3}", ["1 : 2 : 3"], ["1:3:2"]),
]
UNICODE = [
    ("\\boxed{\N{MINUS SIGN}8}", ["-8"], ["8"]),
    ("It is \N{EN DASH}8.", ["-8"], ["8"]),
    ("\N{FULLWIDTH DIGIT FOUR}\N{FULLWIDTH DIGIT TWO}", ["42"], []),
    ("It is ٤٢", ["42"], []),
    ("It is 5²", ["25"], ["5", "52", "2"]),
    (r"\boxed{2½}", ["2.5"], ["2", "21/2"]),
    (r"\boxed{2√12}", [r"4\sqrt3"], ["12"]),
    ("答案是 12 个。", ["12"], []),
    (r"\boxed{3万}", ["30000"], ["3"]),
]
UNITS = [
    (r"\boxed{16}", ["16 (marbles)", "16 marbles", r"16\text{ cm}^2", r"16^\circ", r"\$16", "16 km/h"], ["16c"]),
    (r"\boxed{16\,\mathrm{cm}}", ["16", "16 centimetres", "16cm"], ["16 m", "16 inches"]),
    (r"\boxed{4:30 \text{ p.m.}}", ["4:30 PM"], ["4:30 a.m."]),
    (r"\boxed{9\pi \text{ square units}}", [r"9\pi"], ["9"]),
    (r"\boxed{2 \text{ hours } 30 \text{ minutes}}", ["2 hours 30 minutes"], ["2", "30"]),
    (r"\boxed{30}", [], ["2 hours 30 minutes", "\\begin{pmatrix}2\\\\\n30\\end{pmatrix}", r"n \text{ odd, over } 30"]),
    (r"\boxed{2t}", ["2 t"], ["2"]),
    (r"\boxed{4ab}", ["4ba"], ["4"]),
    (r"\boxed{5 \text{ squared}}", [], ["5"]),
    (r"\boxed{3 \text{ tenths}}", [], ["3"]),
    (r"\boxed{4 \text{ billion}}", ["4,000,000,000", "4000 million"], ["4", "4 million"]),
    ("It costs $1.5 million.", ["1500000"], ["1.5"]),
    (r"\boxed{4k}", [], ["4"]),
    (r"\boxed{12.5\%}", ["12.5", "0.125", "1/8", "12.5 percent"], ["1250", r"0.125\%"]),
    (r"\boxed{0.25}", [r"25\%"], ["25"]),
    (r"\boxed{700\%}", ["700"], ["7"]),
]
CHOICES = [
    (r"\boxed{\textbf{(B) }15}", ["B", "(B)", "15", r"\text{(B)}\ 15"], ["C", "16", "(B) 16", "(C) 15"]),
    (r"\boxed{B}", [r"\textbf{(B) }15", "b"], ["C", "15"]),
    ("The answer is (B).", ["B"], ["A"]),
    ("Of the 4, the correct option is **B**.", ["B"], ["4"]),
    (r"\boxed{(A) (B)}", [], ["A", "B"]),
    (r"\boxed{\text{(A) or (B)}}", [], ["A", "B"]),
    ("<answer>New York</answer>", ["new york"], ["York"]),
    (r"\boxed{A, B}", ["B, A"], ["A", "B"]),
    (r"\boxed{\text{silent}}", ["Silent"], ["listen"]),
]
FORMULAS = [
    (r"\boxed{\left( 3, \dfrac{\pi}{2} \right)}", [r"(3,\frac\pi2)"], [r"(\frac\pi2,3)"]),
    (r"\boxed{(-\infty, 2] \cup (5, \infty)}", [r"(5,\infty)\cup(-\infty,2]"], [r"(-\infty,2)\cup(5,\infty)"]),
    (r"\boxed{y = 2x + 3}", ["y=3+2x", "2x+3"], ["y=2x-3", "3"]),
    (r"\boxed{\frac{\sqrt2}{2}}", [r"\frac{1}{\sqrt{2}}", r"0.5\sqrt2"], ["0.707"]),
    (r"\boxed{(x+1)^2}", ["x^2+2x+1"], ["x^2+1"]),
    (r"\boxed{-2 \le x \le 7}", ["[-2,7]"], ["(-2,7)", "7"]),
    (r"\boxed{\log_{10} 2}", [r"\log 2"], [r"\ln 2"]),
    (r"\boxed{6-5i}", ["-5i + 6"], ["6"]),
    (r"\boxed{\begin{pmatrix}0.5\\ 2\end{pmatrix}}", [r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"], ["2"]),
    (r"\boxed{x=x}", [], ["y=2x+3", "x=5"]),
]
LEFT_TO_DO = [
    (r"\boxed{123 \times 45}", [r"45 \cdot 123"], ["5535"]),
    ("17+25", [], ["42"]),
    (r"\boxed{17+25=42}", ["42"], []),
    (r"\boxed{\int_0^2 x\,dx}", [], ["2"]),
    (r"\boxed{\gcd(12,18)}", [], ["6"]),
    (r"\boxed{2^{10}-1}", ["1023"], []),
    (r"\boxed{\binom{5}{2}}", ["10"], []),
]
LISTS = [
    (r"\boxed{8}", [["8"], [7, 8], (8.0,), [None, "8"], '["8"]', "['7', '8']"], [["7", "9"], "[7, 8]"]),
    (r"\boxed{0.5}", [r'["\\frac{1}{2}"]'], []),
]


@pytest.mark.parametrize(
    ("reply", "right", "wrong"),
    THINKING + MARKS + SEVERAL + PROSE + NUMBERS + UNICODE + UNITS + CHOICES + FORMULAS + LEFT_TO_DO + LISTS,
)
def test_a_reply_meets_only_its_own_answer(reply, right, wrong):
    assert [each for each in right + wrong if builtin.math(reply, each)] == right


def test_the_manuals_table_is_true():
    page = (Path(__file__).parents[3] / "docs/math.md").read_text()
    rows = re.findall(r"\| `(.+)` \| `(.+)` \| `(.+)` \|", page)
    assert len(rows) == page.count("\n| ") - 1
    for answer, right, wrong in rows:
        assert [builtin.math(rf"\boxed{{{answer}}}", each) for each in (right, wrong)] == [1, 0], answer


def test_an_answer_that_is_a_record_is_refused():
    with pytest.raises(TypeError, match=r"data\.answer_column"):
        builtin.math("1", {"value": 1})


@pytest.mark.parametrize("answer", ["9^{9^{9^{9}}}", "(10^{9})!", "1e99999999999", r"\binom{10^{12}}{10^{11}}"])
def test_an_answer_too_large_to_work_out_is_wrong(answer, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(bounded, "CPU_SECONDS", 0.1)
        assert builtin.math(rf"\boxed{{{answer}}}", "7") == 0
    assert builtin.math(r"\boxed{7.0}", "7") == 1


@pytest.mark.parametrize(
    "filler", ["9", "1,", "{", r"\boxed{", r"\boxed{1} ", "<answer>", "$", r"\(", " ", "*a ", "\N{COMBINING TILDE}"]
)
def test_a_long_reply_is_read_without_reaching_the_limit(filler):
    text = filler * (100_000 // len(filler))
    began = time.process_time()
    assert not is_right(text, ["7"])
    assert is_right(text + r". So it is \boxed{7}", ["7"])
    assert time.process_time() - began < bounded.CPU_SECONDS / 2


PIECES = [r"\boxed{", "{", "}", "<answer>", "</answer>", "####", "Answer:", "$", r"\(", r"\)", "\n", " or ", "\ud800"]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(PIECES + list("10.,-^e²½ ")) | st.characters()).map("".join))
def test_no_text_breaks_the_search_for_an_answer(text):
    assert isinstance(extraction.of_reply(text), str)
    assert extraction.of_reference(text + "1")
