"""The content model on scripts that are written without spaces between words."""

import pytest

from streamer import Recommender


@pytest.mark.parametrize(
    ("title", "similar_title", "unrelated_title"),
    [
        pytest.param("รองเท้าวิ่งผู้ชาย", "รองเท้าแตะ", "กระทะไฟฟ้า", id="Thai"),
        pytest.param("iPhoneสีดำ", "iPhoneมือสอง", "กระทะ", id="Thai and Latin"),
        pytest.param("ເກີບແລ່ນ", "ເກີບແຕະ", "ໝວກ", id="Lao"),
        pytest.param("ស្បែកជើងរត់", "ស្បែកជើងផ្ទាត់", "កាបូប", id="Khmer"),
        pytest.param("မြန်မာစာ", "မြန်မာပြည်", "ဖိနပ်", id="Myanmar"),
        pytest.param("ꦧꦱꦗꦮ", "ꦧꦱꦧꦭꦶ", "ꦲꦤ", id="Javanese"),
        pytest.param("ꆈꌠꉙ", "ꆈꌠꁱꂷ", "ꃅꄷ", id="Yi"),
        pytest.param("𠀀𠀁𠀂", "𠀀𠀁𠀃", "𠀄𠀅", id="supplementary Han"),
    ],
)
def test_titles_with_common_words_are_similar(title, similar_title, unrelated_title):
    items = [
        {"item": "query", "title": title},
        {"item": "similar", "title": similar_title},
        {"item": "unrelated", "title": unrelated_title},
    ]
    recommender = Recommender.load(store=":memory:", items=items)
    recommender.train("content")
    answer = recommender.similar("query", model="content")
    assert [entry.item for entry in answer.items] == ["similar"]
