"""The console, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from tests.support.http_server import API_KEY, ITEMS, MARKUP, RATINGS, ServerProcess
from tests.web.browser import expect_list, launch_browser, open_page, submit_rating


@pytest.fixture(scope="module")
def browser(kafka, redis):
    """Starts after Kafka and Redis: installing them needs an event loop, as Playwright does."""
    with launch_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def demo_server(tmp_path_factory):
    with ServerProcess(tmp_path_factory.mktemp("demo"), "demo", "--serve") as server:
        yield server


@pytest.fixture
def page(browser):
    with open_page(browser) as page:
        yield page


def fetch_neighbour_ids(server, user):
    groups = server.get_json(f"/users/{user}")["groups"]
    return [neighbour["user"] for group in groups for neighbour in group["neighbours"]]


def expand_user_links(page):
    while (buttons := page.get_by_role("button", name="more")).count():
        buttons.first.click()


def test_keyboard_finds_a_user_and_expands_an_explanation(page, demo_server):
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    page.goto(demo_server.url)
    expect(page.locator("#examples a")).to_have_count(12)
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    page.keyboard.type("42\n")
    answer = demo_server.get_json("/users/42/top5", explain=True)
    expect_list(page, answer)
    first_entry = answer["items"][0]
    last_entry = answer["items"][-1]
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar").all()]
    assert widths[-1] / widths[0] == pytest.approx(
        last_entry["score"] / first_entry["score"], abs=0.01
    )

    page.get_by_role("slider").press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".total")).to_contain_text(f"over {len(first_entry['because'])} neighbours")
    assert sum(map(int, page.locator(".points").all_inner_texts())) == first_entry["score"]
    assert all(url.startswith(demo_server.url + "/") for url in requested_urls)


def test_slider_and_date_field_select_past_lists(page, demo_server):
    page.goto(demo_server.url + "/#user=42")
    times = demo_server.get_json("/users/42/timeline")["times"]
    current_answer = demo_server.get_json("/users/42/top5")
    slider = page.get_by_role("slider")
    assert len(times) == demo_server.get_json("/users/42")["ratings"]
    slider.fill("20")
    past_answer = demo_server.get_json("/users/42/top5", at=times[20])
    assert past_answer["items"] != current_answer["items"]
    expect_list(page, past_answer)
    page.get_by_label("Exact date").fill("2020-01-01")
    expect(page.locator("#list")).to_contain_text("There was nothing to list on")
    page.get_by_label("Exact date").fill("2025-03-01")
    expect_list(page, demo_server.get_json("/users/42/top5", at="2025-03-01"))
    expect(page.locator("#moment")).to_have_text("1 Mar 2025")
    slider.press("End")
    expect_list(page, current_answer)


def test_neighbours_and_fans_link_to_their_pages(page, demo_server):
    page.goto(demo_server.url + "/#user=42")
    inspection = demo_server.get_json("/users/42")
    expect(page.locator("#neighbours h3")).to_contain_text(
        ["5 neighbours", "15 neighbours", "80 neighbours"]
    )
    expand_user_links(page)
    neighbour_ids = fetch_neighbour_ids(demo_server, "42")
    expect(page.locator("#neighbours a")).to_have_text(neighbour_ids)
    expect(page.locator("#fans a")).to_have_text([fan["user"] for fan in inspection["fans"]])
    page.locator("#neighbours a").first.click()
    expect_list(page, demo_server.get_json(f"/users/{neighbour_ids[0]}/top5"))
    page.go_back()
    expect(page.locator("#user-name")).to_have_text("User 42")


def test_each_rating_changes_the_authors_own_list(page, demo_server):
    page.goto(demo_server.url + "/#user=visitor")
    expect(page.locator("#list .notice")).to_contain_text("trending items")
    expect(page.locator("#list .score")).to_have_text([re.compile(r"^[\d.]{5}$")] * 5)
    previous_neighbour_ids = []
    for item in ("201", "81"):  # a horror film, then a romance
        previous_titles = page.locator("#list bdi").all_inner_texts()
        submit_rating(page, item, 5)
        rated_title = demo_server.get_json("/items", q=item)["items"][0]["title"]
        expect(page.locator(".saved")).to_contain_text(f"{rated_title}” 5.")
        expect(page.locator(".summary")).to_contain_text("fan")
        answer = demo_server.get_json("/users/visitor/top5")
        expect_list(page, answer)
        new_titles = [e["title"] for e in answer["items"] if e["title"] not in previous_titles]
        assert new_titles
        expect(page.locator("#list .title:has(.new) bdi")).to_have_text(new_titles)

        neighbour_ids = fetch_neighbour_ids(demo_server, "visitor")
        new_ids = [user for user in neighbour_ids if user not in previous_neighbour_ids]
        expect(page.locator(".summary")).to_contain_text(
            f"{len(new_ids)} new neighbours, and {len(new_titles)} new items"
        )
        expect(page.locator("#user-facts")).to_contain_text(f"{len(neighbour_ids)} neighbours")
        expand_user_links(page)
        expect(page.locator("#neighbours .new")).to_have_text(new_ids)
        previous_neighbour_ids = neighbour_ids


def test_rating_form_reports_the_changed_lists(page, demo_server):
    fans = [fan["user"] for fan in demo_server.get_json("/users/7")["fans"]]
    lists_before = {fan: demo_server.get_json(f"/users/{fan}/top5") for fan in fans}
    entry = demo_server.get_json("/users/7/top5")["items"][0]
    page.goto(demo_server.url + "/#user=7")
    page.locator("summary").first.click()
    page.get_by_role("button", name="Rate this item").click()
    page.keyboard.press("Enter")
    expect(page.locator(".saved")).to_contain_text(f"{entry['title']}” 5.")
    expect(page.locator(".summary")).to_contain_text(f"The change reached {len(fans)} fans")
    changed_fans = {
        fan for fan in fans if demo_server.get_json(f"/users/{fan}/top5") != lists_before[fan]
    }
    assert set(page.locator("#outcome a").all_inner_texts()) == changed_fans != set()
    expect(page.locator("#list")).not_to_contain_text(entry["title"])


def test_unknown_user_gets_trending_items_and_can_rate_by_title(page, demo_server):
    page.goto(demo_server.url + "/#user=new-user")
    expect(page.locator("#list")).to_contain_text("unknown, so these are the trending items")
    expect(page.locator("#fans")).to_contain_text("Nobody has this user")
    submit_rating(page, "the last orbit", 1e7)
    page.get_by_role("button", name="anyway").click()
    expect(page.get_by_role("alert")).to_contain_text("not within ±1,000,000")
    submit_rating(page, "the last orbit", 4.5)
    expect(page.locator(".summary")).to_contain_text("no fans yet")
    assert demo_server.get_json("/users/new-user")["candidates"] == [
        {"rating": 4.5, "items": ["1"]}
    ]


def test_ids_and_titles_are_escaped_and_fit_a_narrow_viewport(page, server):
    user = f"{MARKUP}/é?#&"
    item = "w" * 200
    server.post_records([{"op": "item", "item": item, "title": MARKUP}])
    server.post_records({"user": user, "item": item, "rating": 4})
    server.post_records(
        [{"user": "writer", "item": item_id, "rating": 5} for item_id in (item, MARKUP)]
    )
    server.post_records({"user": user, "item": "unique", "rating": 1})
    page.set_viewport_size({"width": 360, "height": 640})
    page.goto(server.url)
    page.get_by_label("User id").fill(user)
    page.keyboard.press("Enter")
    expect(page.locator("#user-name")).to_have_text(f"User {user}")
    expect(page.locator("#list bdi")).to_have_text([MARKUP])
    page.locator("summary").click()
    expect(page.locator(".term")).to_contain_text("writer")
    submit_rating(page, item, 2)
    page.get_by_role("button", name="Rate 2 anyway").click()
    expect(page.locator(".saved")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_server_error_is_reported_and_can_be_retried(page, demo_server):
    page.route("**/users/**", lambda route: route.fulfill(status=503, json={"error": "no Redis"}))
    page.goto(demo_server.url + "/#user=42")
    expect(page.locator("#list")).to_contain_text("No Redis.")
    page.unroute("**/users/**")
    page.locator("#list").get_by_role("button", name="Try again").click()
    expect_list(page, demo_server.get_json("/users/42/top5"))


def test_console_prompts_for_the_api_key(page, server_with_key):
    page.goto(server_with_key.url + "/#user=u1")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That key was refused")).to_be_visible()
    page.get_by_label("API key").fill(API_KEY)
    page.keyboard.press("Enter")
    expect(page.locator("#list li")).to_have_count(5)
    expect(page.locator("#shards")).to_contain_text("embedded")


def test_cross_origin_page_can_neither_read_nor_write(page, server, demo_server):
    page.goto(demo_server.url + "/healthz")  # another port is another origin
    script = """async (url) => {
        const body = JSON.stringify({user: "cross-origin", item: "1", rating: 1});
        const headers = {"Content-Type": "application/json"};
        const results = await Promise.allSettled([
            fetch(url + "/users/u1"),
            fetch(url + "/ratings", {method: "POST", body, headers}),
            fetch(url + "/ratings", {method: "POST", body, mode: "no-cors"}),
        ]);
        return results.map((result) => Boolean(result.value?.ok));
    }"""
    assert page.evaluate(script, server.url) == [False] * 3
    assert not server.get_json("/users/cross-origin")["known"]


def test_cluster_console_shows_workers_and_waits_for_lists(page, cluster, tmp_path):
    cluster.load(RATINGS, items=ITEMS, groups="3x3,6x1", shards=2)
    with ServerProcess(tmp_path, "serve", *cluster.arguments) as server:
        server.post_records({"user": "u2", "item": "late", "rating": 1})
        page.goto(server.url + "/#user=u1")
        expect(page.locator("#shards .dead")).to_have_text(["no worker"] * 2)
        assert sorted(page.locator("#shards td:nth-child(3)").all_inner_texts()) == ["0", "1"]
        cluster.start_workers()
        expect(page.locator("#shards .alive")).to_have_text([re.compile(r":\d+$")] * 2)
        submit_rating(page, "brand new", 500)
        page.get_by_role("button", name="as an item id").click()
        page.get_by_role("button", name="anyway").click()
        fans = server.get_json("/users/u1")["fans"]
        expect(page.locator("#outcome .up")).to_have_text(["▲ new"] * len(fans))
        assert fans
        page.close()
