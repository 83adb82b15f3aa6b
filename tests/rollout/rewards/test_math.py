"""Each row is an expected answer, replies that must score 1, and replies that must score 0."""

import pytest

from rollout import RolloutError, rewards
from tests.support.trajectories import completion


def boxed(*contents):
    return [rf"\boxed{{{content}}}" for content in contents]


MAGNITUDES = [
    (
        "1.6e-19",
        [*boxed(r"1.6 \times 10^{-19}", "1.6E-19", r"16 \cdot 10^{-20}"), "It is 1.6 x 10^-19 C.", "1.6 \u00d7 10⁻¹⁹"],
        [*boxed(r"9.1 \times 10^{-31}", "1.7e-19", "1.6e-18", "0", "1.6"), "It is 1.6"],
    ),
    ("0.0000003", boxed("3e-7", r"\frac{3}{10^7}"), boxed("0.0000001", "0", "0.00000031")),
    (r"\frac{1}{3^{60}}", boxed("3^{-60}", r"\frac{1}{9^{30}}"), boxed(r"\frac{1}{3^{50}}", "0")),
    (r"\frac{\pi}{10^{30}}", boxed(r"10^{-30}\pi"), boxed(r"\frac{\pi}{10^{31}}", r"\frac{e}{10^{30}}")),
    ("4.5e33", [*boxed("4.5e33", r"45 \times 10^{32}"), "The answer is 4.5e+33."], boxed("4.5e32", "4.5", "33")),
    (3e-5, ["It is 0.00003", "It is 3e-5.", *boxed("3e-5")], ["It is 3", "0.000031", "-5"]),
    ("0", boxed("0.0", "1-1", r"\sin(\pi)"), boxed("1e-9", r"10^{-30}", r"e^{-100}")),
    ("1", boxed("1.000", r"\frac{7}{7}"), boxed("1.0000001", "0.9999999", r"1 + 10^{-40}")),
    ("2^{200}", boxed("4^{100}"), boxed("2^{200}+1", "9^{9^9}")),
    (r"10^{-20} x", boxed(r"\frac{x}{10^{20}}"), boxed(r"10^{-21} x")),
    ("(1e-9, 2)", boxed("(0.000000001, 2)"), boxed("(2e-9, 2)")),
    ("x < 1e-9", boxed("x < 10^{-9}"), boxed("x < 2e-9")),
    (0.1 + 0.2, boxed("0.3"), boxed("0.3001")),
    ("5000000", ["The answer is 5 million.", *boxed(r"5 \text{ million}", r"5\,000\,000", "5{,}000{,}000")], ["5"]),
    ("5", [r"It is \boxed{5} million."], ["The answer is 5 million.", "The answer is 5 squared."]),
]
FRACTIONS = [
    (
        r"\frac{1}{3}",
        [*boxed("0.333333", "1/3", r"\dfrac26", r"0.\overline{3}", r"\frac13 \approx 0.33"), "So it is 1/3.", "⅓"],
        boxed("0.33", "0.3", "0.333334", "3"),
    ),
    (r"\frac{1}{12}", boxed("0.083333"), boxed("0.0833")),
    ("0.33", boxed(r"\frac{33}{100}", ".33", r"\frac{1}{3} \approx 0.33"), boxed(r"\frac{1}{3}", "0.333")),
    ("1.5", [*boxed(r"1\frac{1}{2}", "3/2", "1.50"), "The answer is 1 1/2.", "1½"], ["1/2", "15"]),
    (r"-\frac{1}{2}", [*boxed("-0.5", r"\frac{-1}{2}"), "It is \u22121/2"], ["It is 1/2"]),
    (r"50\%", [*boxed("50", "0.5", "50%", r"\frac12"), "It is 50 percent."], boxed("5", r"0.5\%")),
    ("12.5", ["It is 12.5%.", r"It is $12.5\%$."], ["It is 125%."]),
    ("0.25", ["It is 25%."], ["It is 0.25%."]),
]
EXPRESSIONS = [
    ("2", ["Answer: 2", r"Answer: \sqrt{4}"], [r"Answer: 2\sqrt{3}", "Answer: 2√3", "2x", "2^5", *boxed("2ab", "2t")]),
    ("4", ["Answer: 2^2", "4!"], ["Answer: 4π", "It is 4 pi", "The answer is 4i.", *boxed("4!", "4 i")]),
    ("3", ["1 + 2 = 3"], ["It is sqrt(3).", "It is 2^3", "It is 2/3", "It is x + 3", "It is xy+3", "It is -3"]),
    (r"2\sqrt{3}", [r"Answer: 2\sqrt{3}", "It is 2√3.", "2*sqrt(3)", *boxed(r"\sqrt{12}", "3.464102")], boxed("3.46")),
    (r"4\pi", ["Answer: 4π", "The area is 4 pi.", *boxed(r"4\pi \text{ cm}^2")], ["Answer: 4"]),
    ("x^2 + 2x + 1", [*boxed("(x+1)^2", "1+2x+x^2"), "The answer is x^2 + 2x + 1."], boxed("(y+1)^2", "1")),
    ("6", boxed("2(3)", "3!", r"\binom{4}{2}"), boxed("4 2")),
    ("5", boxed("2+3"), boxed("2(3)")),
    (r"\frac{1}{1+i}", boxed(r"\frac{1-i}{2}"), boxed(r"\frac{1+i}{2}")),
    ("3+4i", boxed("4i + 3"), boxed("3-4i", "7")),
    (r"\infty", ["The answer is ∞.", *boxed(r"+\infty")], boxed(r"-\infty", "5")),
    ("5!", boxed("120", "5!"), boxed("5")),
    (r"\log_2 3", boxed(r"\frac{\ln 3}{\ln 2}"), boxed(r"\log_3 2")),
    (
        r"\begin{pmatrix} 1/2 \\ -2 \end{pmatrix}",
        boxed(r"\begin{bmatrix} 0.5 \\ -2 \end{bmatrix}"),
        boxed(r"\begin{pmatrix} -2 \\ 1/2 \end{pmatrix}", r"\begin{pmatrix} 1/2 & -2 \end{pmatrix}", "-2"),
    ),
]
EQUATIONS = [
    (
        "5",
        [*boxed("x = 5", "x = 2 + 3 = 5", "5 = x", "a + b = 5"), "So x = 5."],
        boxed("x = 4 = 5", "x > 5", r"x \ne 5"),
    ),
    ("x = 5", boxed("5", "x=5", "5 = x"), boxed("y = 5", "x = 6")),
    ("y = 2x + 1", boxed("2x + 1", "y - 1 = 2x", "2y = 4x + 2"), boxed("y = 2x - 1", "0 = 0")),
    ("x^2 + y^2 = 1", boxed("y^2 = 1 - x^2"), boxed("1")),
    ("x = 1, y = 2", boxed("y = 2, x = 1", "(1, 2)", "1, 2"), boxed("x = 2, y = 1", "2, 1", "2")),
]
COLLECTIONS = [
    (
        "(1, 2)",
        [*boxed(r"\left( 1, 2 \right)", "x = 1, y = 2", "(x, y) = (1, 2)"), "The answer is (1, 2)."],
        boxed("(2, 1)", "[1, 2]", r"\{1, 2\}", "2"),
    ),
    ("(3, -1, 0.5)", boxed(r"(3,-1,\frac12)"), boxed("(-1, 3, 0.5)", "(3, -1)")),
    ("(1,250)", boxed("(1, 250)"), boxed("1250")),
    ("[0, 1)", [*boxed(r"0 \le x < 1", r"x \in [0, 1)"), "The answer is [0, 1)."], boxed("[0, 1]", "(0, 1)", "0, 1")),
    ("x > 2", boxed(r"(2, \infty)", "2 < x"), boxed(r"x \ge 2", "x < 2", "y > 2", "2")),
    (
        r"(-\infty, -2) \cup (2, \infty)",
        boxed(r"(2, \infty) \cup (-\infty, -2)", r"x < -2 \text{ or } x > 2"),
        boxed(r"(2, \infty)", "x^2 > 4"),
    ),
    (
        "-2, 3",
        [
            *boxed("3, -2", r"\{3, -2\}", r"x = 3 \text{ or } x = -2"),
            r"$\boxed{3}$ and $\boxed{-2}$",
            "x = 3 or x = -2",
        ],
        [*boxed("3", "-2, 3, 4"), "The answer is 3."],
    ),
    ("3, 3, 5", boxed("5, 3, 3"), boxed("3, 5, 5")),
    (r"\mathbb{R}", boxed(r"(-\infty, \infty)"), boxed(r"(0, \infty)")),
    (r"1 \pm \sqrt{2}", boxed(r"1 - \sqrt2, 1 + \sqrt2"), boxed(r"1 + \sqrt2")),
]
UNITS = [
    (
        "18",
        [
            r"She makes \$18.",
            "She makes $18 a day.",
            "**18 dollars**",
            *boxed(r"\$18.00", r"18 \text{ eggs}", "18 eggs"),
        ],
        boxed(r"18 \text{ or more}", r"18\text{ thousand}"),
    ),
    (r"5 \text{ cm}", ["It is 5 centimeters.", "5cm", *boxed("5", r"5\,\mathrm{cm}")], ["It is 5 m.", *boxed("5 kg")]),
    ("12", ["The area is 12 cm^2.", "It is 12 m².", "He is 12th.", *boxed(r"12 \text{ m/s}")], ["It is 2"]),
    (r"90^\circ", ["It is 90°.", "90 degrees", *boxed("90", r"90^{\circ}")], boxed(r"90 \text{ radians}")),
    (r"12 \text{ cm}^2", ["12 square centimeters"], boxed(r"12 \text{ cm}^3")),
    ("3:30 PM", ["It ends at 3:30 p.m.", *boxed("3:30")], ["It ends at 3:30 AM.", *boxed("1:10")]),
    ("2m", boxed("2 m", r"m \cdot 2"), boxed("2", "2n")),
    ("52_8", [*boxed("52_{8}", "52"), "It is 52₈."], boxed("52_9", "42", "25_8")),
    ("1A_{16}", boxed(r"\text{1A}_{16}"), boxed("A1_{16}")),
]
WORDS = [
    ("east", [*boxed("east", r"\text{East}"), "The answer is east.", "East"], [*boxed("seat", r"\text{seat}"), "west"]),
    (r"\text{Evelyn}", ["Answer: Evelyn, because she ran 5 km."], ["Answer: Evelyn or Carla", "Answer: Evelyn, Carla"]),
    ("no", ["No."], boxed("on", "not")),
    ("ACD", boxed("ACD", r"\text{ACD}"), boxed("DCA", "AC")),
    ("east, north", boxed("north, east"), boxed("seat, thorn")),
    ("xy", boxed(r"y \cdot x"), boxed("x + y")),
    (
        "B",
        ["The answer is B.", "Answer: (B) 42", "B", "**B)** 7", *boxed("B", r"\text{(B)}", r"\textbf{(B)}\ 42")],
        ["The answer is C.", "Answer: B or C", "Answer: (B), (C)", *boxed("A, B", "AB"), r"\boxed{A} \boxed{B}"],
    ),
    ("(A)", ["The answer is A, because 2 > 1."], ["A cat is the answer", "The answer is a prime."]),
]
FINAL_ANSWERS = [
    (
        "42",
        [
            r"\boxed{17}. No, sorry: \boxed{42}",
            r"\boxed{42}. To check, 42 - 25 = 17.",
            r"$\boxed{42}$, that is, $$\boxed{42}$$",
            r"Put it in \boxed{}: \boxed{42}",
            r"\boxed{17}. Wait, that is wrong. The final answer is 42.",
            "First, \\boxed{6} rows.\n\nThen each of those rows has seven, so there are \\boxed{42}",
            *boxed(r"6 \times 7 = 42"),
            "The answer is 42, because 6 rows have 7 each.",
            "The answer is 42 (6 x 7).",
            "It is 42, not 17.",
            "It is 42 or 84/2.",
            "**Final Answer:**\n\n$$42$$\n\nThat took 3 steps.",
            "Answer: The 6 rows have 42 seats.",
            "One costs $7, so 6 cost $42.",
            "20% of 210 = 42",
            "On day 3, 42 are left.",
            "He can walk 3 km or take the bus. The trip takes 42 minutes.",
            "It rose from 17 to 42.",
            "Start with $x=6$. Then there are 42.",
            "Start with $x=6$. <answer>42</answer> 3 steps.",
            "6 * 7 = <<6*7=42>>42\n#### 42",
            "- 42",
            "> 42",
            "Answer:\n1. There are 6 rows.\n2. They have 42 seats.",
            "### Answer\n12 / 2 = 6\n6 * 7 = 42",
            "40 minutes + 2 minutes = 42 minutes",
            "14 hours x $3 = $42.",
            "It is half of 84, or 84/2 = 42 feet.",
            "With 3 or more people it costs $42.",
            r"The ways to roll a 5 or higher are \boxed{42}.",
            "Step 1: 12/2 = 6\nStep 2: 6 * 7 = 42",
            r"\[\begin{aligned} a &= 40 + 2 \\ &= 42 \end{aligned}\]",
            '{"answer": 42}',
            *boxed(r"\text{42 clips}", r"\textbf{(C) }42", r"42\ \mathrm{m\,s^{-1}}"),
            "It is 42!",
        ],
        [
            *("It is 17 or 42", "It is 42 or 17", "17, or maybe 42", "Maybe 17. Maybe 42.", "$17$ or $42$"),
            *("The answer is 42 or 17.", "The answer is 42 (or 17).", "17 apples or 42 apples", "41, 42", "17/42"),
            *("It is between 17 and 42.", "The answer is 17 to 42.", "The answer is 42, 43, 44", "40 41 42"),
            *(
                "The answer is not 42.",
                "It isn't 42",
                "The answer is 17. I used 42 of them.",
                "It is more than 42.",
                "Answer: >42",
            ),
            *boxed("17 = 42", "42 = 17", "17, 42", r"17 \text{ or } 42", r"\pm 42", "40 2", "(x+1)^{5000}"),
            *(r"\boxed{17} or \boxed{42}", r"\boxed{42} or 17", r"17 or $\boxed{42}$", "\\boxed{17}\n\\boxed{42}"),
            r"It could be \boxed{17}. It could also be \boxed{42}.",
            r"\boxed{42}. No, sorry: \boxed{17}",
            r"\boxed{42}. Wait, that is wrong. The answer is 17.",
            r"So \boxed{42",
            "<answer>17</answer><answer>42</answer>",
            "<think>It is \\boxed{42}.</think>I cannot say.",
            "<think>It is \\boxed{42}",
            "",
        ],
    ),
    ("1,250", ["So 1250.", "It is $1,250.00", *boxed(r"1,\!250", "x = 1,250")], ["So 250.", *boxed("1, 250")]),
]
VARIABLES = [
    (r"4\pi", ["It is 4π cm².", r"It is $4\pi$ m.", r"$\boxed{4\pi}$ m^2"], boxed(r"4\pi R^2", r"4\pi Rh")),
    (r"4\pi R^2", boxed(r"4 R^2 \pi"), boxed(r"4\pi", r"4\pi r^2")),
    (r"\frac32 P V", boxed(r"\frac{3PV}{2}"), boxed(r"\frac32 R T", r"\frac32 RT", r"\frac32")),
    (r"\frac12 m v^2", boxed(r"\frac{mv^2}{2}"), boxed(r"\frac12 m v^3", r"\frac12", r"\frac12 \text{ m}")),
    (r"\frac12", [r"\boxed{\frac12} m"], boxed(r"\frac12 m v^2", r"\frac12 m v^3", r"\frac12 mg", r"\frac12 ml^2")),
    (r"\frac{\sqrt3}{4}", boxed(r"\frac{\sqrt3}{4} \text{ m}^2"), boxed(r"\frac{\sqrt3}{4} s^2")),
    (
        "2",
        [*boxed("2 mg", "2kg", "2 N", "2 m/s", "2 m s^{-1}", "2 Hz", "2 TVs", "2 sq ft"), "So 1 m + 1 m = 2 m."],
        [*boxed("2 n", "2mg", "2 Mg", "2 m g", "2 s^2", "2 R", "2 RT", "2 V/R"), "The answer is 2 n.", "It is 2mg."],
    ),
    ("x + 2", boxed("2 + x"), boxed("x + 2 m")),
    (r"2 \text{ mg}", boxed("2mg", "2 milligrams"), boxed("2g", "2mg h")),
    (
        "5 m/s^2",
        [*boxed("5", r"5\ \mathrm{m\,s^{-2}}", r"5 \text{ m/s}^2", "5m/s^2"), "It is 5 meters per second squared."],
        [*boxed("5 m/s", r"5 \text{ m/s}", "5 m^2/s"), "It is 5 meters per second."],
    ),
    ("60 mph", ["It is 60 miles per hour.", *boxed(r"60 \text{ miles an hour}")], boxed("60 km/h")),
    (
        r"30^\circ F",
        ["It is 30°F.", "It is 30 degrees Fahrenheit.", *boxed("30", r"30^\circ")],
        [*boxed(r"30^\circ C", r"30^\circ\text{C}"), "It is 30 degrees Celsius."],
    ),
    ("R-r", boxed("-r + R"), boxed("r-R", "0")),
    ("R+2r", boxed("2r + R"), boxed("2R+r", "3r")),
    ("R", boxed(r"\frac{2R}{2}"), boxed("r")),
    (r"\Omega - \omega", boxed(r"-\omega + \Omega"), boxed(r"\omega - \Omega")),
    ("v_A - v_a", boxed("-v_a + v_A"), boxed("v_a - v_A")),
    ("M_1 - m_1", boxed("-m_1 + M_{1}"), boxed("m_1 - M_1")),
]
UNSOLVED = [
    ("x = 5", boxed("x = 10/2"), boxed("2x=10", "x - 5 = 0")),
    (
        "5",
        [
            *boxed("f(2) = 5", "f(x) = 5", "AB = 5", r"\angle A = 5", r"\text{Area} = 5", "y = 2x = 5"),
            "So 5x1=5.",
            "10 x .5 = 5",
        ],
        [*boxed("x^2=5", "2x+1=5", "5 = 2x", r"\sqrt{x} = 5"), "So 2x + 1 = 5."],
    ),
    ("x^2 - 1 = 0", boxed("x^2 = 1"), boxed("x^2 = 2")),
]
RESTATED = [
    (
        "1/3",
        [r"\boxed{1/3}, or about 0.33", r"\boxed{1/3}, or roughly 33%", r"0.33, or \boxed{1/3}", "1/3, or about 0.33"],
        [r"\boxed{1/3}, or about 0.5", r"\boxed{1/3} or 0", r"\boxed{0.33}, or 1/3", r"\boxed{1/3} or roughly 0.35"],
    ),
    (
        "60",
        [r"\boxed{60} minutes (or 1 hour)", r"$\boxed{60}$ minutes, or 1 hour", r"\boxed{60} cents, or $0.60"],
        [r"\boxed{60} minutes (or 2 hours)", r"\boxed{60} or 1", "The answer is 60 hours and 30 minutes."],
    ),
    ("25", [r"\boxed{25}\%, or 1/4", r"$\boxed{25}\%$ (or 0.25)"], [r"\boxed{25}\%, or 1/5", r"\boxed{25} or 1/4"]),
    (r"25\%", [r"\boxed{25}\%, or 1/4"], [r"\boxed{25}\% or 17\%"]),
    ("0.5", [r"\boxed{0.5}\%"], [r"\boxed{0.5} or 1", r"\boxed{0.5} or 9^{9^9}"]),
]
STEPS_AND_HEDGES = [
    (
        "42",
        [
            r"Step 1: \boxed{17} apples and then the total is \boxed{42}",
            r"\boxed{17} are red and so there are \boxed{42}",
            "The answer is 42.\n\nThis answer is correct because 17 + 25 ...",
            "The answer is 42. Let us check the answer: 42 - 25 = 17.",
            "The answer is 17. No, the answer is actually 42.",
            r"It is \boxed{42} if we count the driver.",
            "- 6 rows\n- 42 seats",
            "- 12 / 2 = 6\n- 6 * 7 = 42",
        ],
        [
            *("Possible answers:\n- 17\n- 42", "It is one of:\n1. 17\n2. 42", "* 17 apples\n* 42 apples"),
            *(r"\boxed{17} if even, \boxed{42} if odd", r"$\boxed{17}$ for $n = 2$, $\boxed{42}$ for $n = 3$"),
            *(r"If even, \boxed{17}. If odd, \boxed{42}.", r"\boxed{42} if odd, else 17", "17 if even, 42 if odd"),
            r"One is \boxed{17} and the other is \boxed{42}",
            "The answer is 42. This answer is wrong because 17 + 26 = 43.",
        ],
    ),
    ("4", [r"I will put the answer in \boxed{}. So 2+2 = 4"], [r"2+2 = 4, so it is \boxed{}"]),
    (
        "B",
        ["The answer is B.\nThis answer is correct.", r"I will use \boxed{}. The answer is B. C is too small."],
        ["The answer is B. Or C", "The answer is B.\nOr maybe it is C.", r"\boxed{B} or C", "Answer: B. It might be C"],
    ),
    ("right", ["The answer is right."], ["The answer is right.\nOr obtuse.", r"\boxed{right} or obtuse"]),
]
ROWS = [
    *(*MAGNITUDES, *FRACTIONS, *EXPRESSIONS, *EQUATIONS, *COLLECTIONS, *UNITS, *WORDS, *FINAL_ANSWERS),
    *(*VARIABLES, *UNSOLVED, *RESTATED, *STEPS_AND_HEDGES),
]


def score(answer, reply):
    return rewards.math({"answer": answer}, completion(text=reply))


@pytest.mark.parametrize(("answer", "right", "wrong"), ROWS, ids=[str(row[0]) for row in ROWS])
def test_right_replies_score_1_and_wrong_ones_0(answer, right, wrong):
    refused = [reply for reply in [*right, *boxed(answer)] if score(answer, reply) != 1]
    accepted = [reply for reply in wrong if score(answer, reply) != 0]
    assert (refused, accepted) == ([], [])


@pytest.mark.parametrize(
    "piece", ["1", "1 + ", "(", "$", r"\boxed{", r"\boxed{1} ", "1, ", "The answer is ", " ", r"\(", "\n- 1", "1 if "]
)
def test_a_reply_that_repeats_itself_scores_0_within_the_deadline(piece):
    assert score("42", "It is " + piece * (50_000 // len(piece))) == 0


def test_an_expected_answer_may_be_a_whole_solution():
    assert [score(r"Thus it is $\boxed{\frac{1}{2}}$, in 3 steps.", reply) for reply in ("0.5", "3")] == [1, 0]


def test_an_answer_of_nothing_but_delimiters_is_an_error():
    with pytest.raises(RolloutError, match="no number, formula or LaTeX"):
        score("$ $", "1")
