"""The console with ambiguous input, an unreliable server and a phone, on fixed neighbour lists."""

from random import Random

import pytest
from playwright.sync_api import expect

from streamer import Recommender
from tests.support.http_server import ServerProcess
from tests.web.browser import expect_list, launch_browser, open_page, submit_rating

TITLES_BY_ID = {
    "589": "Terminator 2: Judgment Day (1991)",
    "1240": "Terminator, The (1984)",
    "60069": "WALL·E (2008)",
    "300": "Quiz Show (1994)",
    "51662": "300 (2007)",
    **{f"film{index}": "A Long Title " * (1 + index % 7) + str(index) for index in range(25)},
}
FIRST_TIME_SECONDS = 1_000_000_000
PAST_DATE = "2001-11-01"
TIMELINE_SECONDS = 10_000_000
MIN_TOUCH_SIZE_PX = 44


@pytest.fixture(scope="module")
def film_server(tmp_path_factory):
    """A shared server. Each test that writes has its own user."""
    random = Random(1)
    ratings = [
        {
            "user": user,
            "item": item,
            "rating": random.randint(1, 10) / 2,
            "time": FIRST_TIME_SECONDS + random.randrange(TIMELINE_SECONDS),
        }
        for user in range(30, 50)
        for item in random.sample(list(TITLES_BY_ID), 10)
    ]
    items = [{"item": item, "title": title} for item, title in TITLES_BY_ID.items()]
    directory = tmp_path_factory.mktemp("films")
    Recommender.load(ratings, directory / "store.db", items=items, similarity="cosine").close()
    with ServerProcess(directory, "serve", "--store", directory / "store.db") as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared_page(browser):
    with open_page(browser) as page:
        page.clock.install()
        yield page


@pytest.fixture
def page(shared_page):
    yield shared_page
    shared_page.goto("about:blank")
    shared_page.unroute_all()


def fetch_ratings(server, user):
    ratings = server.get_json(f"/users/{user}/ratings")["ratings"]
    return {rating["item"]: rating["rating"] for rating in ratings}


def click_button(page, name):
    page.get_by_role("button", name=name).click()


def find_user(page, text):
    page.get_by_label("User id").fill(text)
    page.keyboard.press("Enter")


def test_inexact_title_or_padded_id_creates_no_item(page, film_server):
    page.goto(film_server.url + "/#user=inexact")
    for text, title in [("Wall-E", "WALL·E"), ("Terminator II", "Terminator 2")]:
        submit_rating(page, text, 4)
        click_button(page, title)
        expect(page.locator(".summary")).to_be_visible()
    assert fetch_ratings(film_server, "inexact") == {"60069": 4, "589": 4}
    submit_rating(page, "1240 ", 3)
    expect(page.locator(".saved")).to_contain_text("Terminator, The")
    assert fetch_ratings(film_server, "inexact") == {"60069": 4, "589": 4, "1240": 3}


def test_new_item_requires_confirmation(page, film_server):
    page.goto(film_server.url + "/#user=creator")
    submit_rating(page, "rejected", 1)
    expect(page.locator("#outcome")).to_contain_text("“rejected” is not in the catalogue")
    click_button(page, "Cancel")
    submit_rating(page, "confirmed ", 1)
    click_button(page, "Use “confirmed” as an item id")
    expect(page.locator(".saved")).to_be_visible()
    assert fetch_ratings(film_server, "creator") == {"confirmed": 1}


def test_id_that_is_also_a_title_offers_both_with_existing_ratings(page, film_server):
    film_server.post_records({"user": "chooser", "item": "300", "rating": 2})
    page.goto(film_server.url + "/#user=chooser")
    submit_rating(page, "300", 5)
    expect(page.locator(".choices button")).to_have_text(
        ["Quiz Show (1994) id 300 · rated 2", "300 (2007) id 51662", "Cancel"]
    )
    click_button(page, "300 (2007)")
    expect(page.locator(".saved")).to_be_visible()
    assert fetch_ratings(film_server, "chooser") == {"300": 2, "51662": 5}


def test_undo_restores_a_replaced_rating_and_removes_a_new_one(page, film_server):
    film_server.post_records({"user": "undoer", "item": "589", "rating": 2})
    page.goto(film_server.url + "/#user=undoer")
    submit_rating(page, "589", 5)
    expect(page.locator("#outcome")).to_contain_text("has already rated “Terminator 2")
    assert fetch_ratings(film_server, "undoer") == {"589": 2}
    click_button(page, "Rate 5 anyway")
    click_button(page, "Undo")
    expect(page.locator(".saved")).to_contain_text("Restored the rating 2")
    expect(page.locator(".summary")).to_be_visible()
    submit_rating(page, "1240", 5)
    click_button(page, "Undo")
    expect(page.locator(".saved")).to_contain_text("Removed the rating")
    assert fetch_ratings(film_server, "undoer") == {"589": 2}


def test_rating_outside_the_scale_requires_confirmation(page, film_server):
    page.goto(film_server.url + "/#user=outlier")
    expect(page.locator("#scale")).to_have_text("Scale: 0.5 to 5")
    submit_rating(page, "589", 45)
    expect(page.locator("#outcome")).to_contain_text("45 is outside the scale of 0.5 to 5")
    assert not fetch_ratings(film_server, "outlier")
    click_button(page, "Rate 45 anyway")
    expect(page.locator("#scale")).to_have_text("Scale: 0.5 to 45")
    click_button(page, "Undo")
    expect(page.locator("#scale")).to_have_text("Scale: 0.5 to 5")


def test_rating_with_fixed_lists_marks_ranks_and_keeps_neighbours(page, film_server):
    answer = film_server.get_json("/users/31/top5")
    page.goto(film_server.url + "/#user=31")
    submit_rating(page, answer["items"][0]["item"], 5)
    expect(page.locator(".summary")).to_contain_text("0 new neighbours, and 1 new item")
    expect(page.locator("#list .up")).to_have_text(["▲ 1"] * 4 + ["new"])
    expect(page.locator("#neighbours .new")).to_have_count(0)


def test_suggestions_are_page_elements_for_keyboard_and_mouse(page, film_server):
    page.goto(film_server.url + "/#user=typist")
    field = page.get_by_role("combobox")
    field.fill("The Terminator")
    page.get_by_role("option", name="Terminator, The (1984)").click()
    expect(field).to_have_value("Terminator, The (1984)")
    field.fill("300")
    expect(page.get_by_role("option")).to_have_count(2)
    for key in ("ArrowDown", "ArrowDown", "Enter", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".saved")).to_be_visible()
    assert fetch_ratings(film_server, "typist") == {"51662": 5}


def test_user_search_trims_whitespace_and_explains_dot_segments(page, film_server):
    film_server.post_records({"user": "43 ", "item": "589", "rating": 1})
    page.goto(film_server.url)
    find_user(page, "42 ")
    expect_list(page, film_server.get_json("/users/42/top5"))
    find_user(page, "43 ")
    expect(page.locator("#user-name")).to_have_text("User “43 ”")
    for user in (".", ".."):
        find_user(page, user)
        expect(page.get_by_role("heading", level=1)).to_contain_text(f"show the user “{user}”")


def test_slider_label_includes_the_time_of_day(page, film_server):
    page.goto(film_server.url + "/#user=42")
    time = film_server.get_json("/users/42/timeline")["times"][30]
    page.get_by_role("slider").fill("30")
    expect(page.locator("#moment")).to_contain_text(f"2001, {time[11:19]} UTC")
    expect(page.get_by_label("Exact date")).to_have_value("")
    expect_list(page, film_server.get_json("/users/42/top5", at=time))


def test_date_survives_navigation_and_now_button_clears_it(page, film_server):
    page.goto(film_server.url + "/#user=42")
    page.get_by_label("Exact date").fill(PAST_DATE)
    page.locator("#fans a").first.click()
    expect(page.locator("#moment")).to_have_text("now")
    page.go_back()
    expect(page.locator("#moment")).to_have_text("1 Nov 2001")
    expect_list(page, film_server.get_json("/users/42/top5", at=PAST_DATE))
    page.get_by_label("Exact date").fill("2020-01-01")
    click_button(page, "Now")
    expect(page.locator("#moment")).to_have_text("now")
    expect(page).to_have_url(film_server.url + "/#user=42")


def test_nonexistent_date_is_an_error(page, film_server):
    page.goto(film_server.url + f"/#user=42&at={PAST_DATE}")
    page.get_by_label("Exact date").press_sequentially("02302001")
    expect(page.get_by_role("alert")).to_contain_text("does not exist")
    expect(page.locator("#moment")).not_to_have_text("now")
    page.goto(film_server.url + "/#user=42&at=2001-02-30")
    expect(page.locator("#list .error")).to_contain_text("2001-02-30")
    expect(page.locator("#moment")).to_have_text("2001-02-30")


def test_unanswered_query_shows_a_loading_state_then_a_timeout(page, film_server):
    page.goto(film_server.url + "/#user=42")
    expect(page.locator("#list li")).to_have_count(5)
    page.route("**/top5?at=*", lambda route: None)
    page.get_by_label("Exact date").fill(PAST_DATE)
    expect(page.locator("#list")).to_have_attribute("aria-busy", "true")
    page.clock.fast_forward(36_000)
    expect(page.locator("#list")).to_contain_text("The server did not respond within 35 s")


def test_outage_is_detected_and_recovery_keeps_the_date(page, film_server):
    page.goto(film_server.url + "/#user=42")
    expect(page.locator("#list li")).to_have_count(5)
    page.route("**/*", lambda route: route.abort())
    page.clock.fast_forward(2000)
    expect(page.locator("#outage")).to_be_visible()
    page.get_by_label("Exact date").fill(PAST_DATE)
    expect(page.locator("#list")).to_contain_text("The server cannot be reached")
    page.unroute_all()
    page.clock.fast_forward(2000)
    expect_list(page, film_server.get_json("/users/42/top5", at=PAST_DATE))
    expect(page.get_by_role("alert")).to_have_count(0)


def test_lost_response_reports_a_possible_write_and_reloads(page, film_server):
    def drop_response(route):
        film_server.post_records(route.request.post_data_json)
        route.abort()

    entry = film_server.get_json("/users/32/top5")["items"][0]
    page.goto(film_server.url + "/#user=32")
    page.route(film_server.url + "/ratings", drop_response)
    submit_rating(page, entry["item"], 5)
    expect(page.locator("#outcome")).to_contain_text("may have been saved")
    assert entry["item"] in fetch_ratings(film_server, "32")
    expect_list(page, film_server.get_json("/users/32/top5"))


def test_rating_during_a_pending_one_is_queued(page, film_server):
    pending_routes = []
    page.goto(film_server.url + "/#user=queued")
    page.route("**/wait", lambda route: pending_routes.append(route), times=1)
    with page.expect_request("**/wait"):
        submit_rating(page, "589", 1)
    submit_rating(page, "1240", 2)
    expect(page.locator(".submission")).to_have_count(2)
    pending_routes[0].continue_()
    expect(page.locator(".summary")).to_have_count(2)
    assert fetch_ratings(film_server, "queued") == {"589": 1, "1240": 2}


def test_phone_has_a_stationary_slider_and_touch_sized_targets(browser, film_server):
    viewport = {"width": 360, "height": 740}
    with open_page(browser, viewport=viewport, is_mobile=True, has_touch=True) as page:
        page.goto(film_server.url + "/#user=42")
        slider = page.get_by_role("slider")
        slider_offsets = set()
        list_heights = set()
        for position in ("1", "10", "30", "60"):
            slider.fill(position)
            expect(page.locator("#list")).to_have_attribute("aria-busy", "false")
            slider_offsets.add(slider.evaluate("slider => slider.offsetTop"))
            list_heights.add(page.locator("#list").bounding_box()["height"])
        assert len(slider_offsets) == 1 < len(list_heights)
        page.locator("summary").first.tap()
        expect(page.locator(".term a").first).to_be_visible()
        heights = page.locator(":is(a, button, input):visible").evaluate_all(
            "elements => elements.map((element) => element.offsetHeight)"
        )
        assert min(heights) >= MIN_TOUCH_SIZE_PX
