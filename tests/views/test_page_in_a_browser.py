"""The page, as a user works it in a real browser."""

import re

import pytest

import otel_train
from otel_train.clock import clock
from tests.recorded import archives
from tests.support import browser as browsing
from tests.support import records
from tests.support.browser import PHONE, is_in_view, opened, place_in, settle, ticks_of
from tests.support.budgets import detail_in
from tests.support.processes import cli

NAME = "<img src=x onerror=\"document.title='run'\"></script><script>document.title='run'</script>"
STEPS, STALL = 1500, 940


def outside_spans(step):
    return 0.002 + 0.01 * step / STEPS + 0.9 * (step == STALL)


def share_of_the_time_at(step):
    """Return how far through the job the middle of this step is."""
    seconds = [0.004 + outside_spans(number) for number in range(1, STEPS + 1)]
    return (sum(seconds[: step - 1]) + seconds[step - 1] / 2) / sum(seconds)


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def drifting(tmp_path_factory):
    """The page of a job that gets steadily slower in `summarise`, and stalls once in `upload`."""

    def attributes(step, rank):
        stacks = [f"unexplained;own;builtins.sum;summarise (/a.py:15) {1e3 * (outside_spans(step) % 0.9):.0f}"]
        stacks += ["unexplained;own;time.sleep;upload (/a.py:19) 900"] * (step == STALL)
        stacks += ["reward judge;own;time.sleep;ask (/a.py:29) 2"]
        return {"rank": {"train.stacks": "\n".join(stacks), "train.memory.host_bytes": 2**30}}

    def phases(step, rank):
        return {"forward": 0.002, records.NO_SPAN: outside_spans(step), "reward judge": 0.002}

    folder = tmp_path_factory.mktemp("drifting")
    options = {"ranks": 1, "steps": STEPS, "attributes": attributes, "device": "cpu", "noise": 0.002}
    return page_of(records.write(folder / "run.jsonl", phases, **options), folder)


def page_of(source, folder, *options):
    cli("report", source, *options, "--html", folder / "report.html")
    return folder / "report.html"


def follow(page, kind, words):
    page.locator(".finding", has=page.locator(f"b:text-is('{kind}')")).get_by_role("link", name=words).click()
    settle(page)


def open_step(page):
    settle(page)
    return page.inner_text("#step h2")


def shown_boxes(page):
    """Return the widths of the boxes of the flame graph that was last gone to, in percent."""
    script = "boxes => boxes.map(box => [box.textContent, parseFloat(box.style.width)])"
    return dict(page.locator(".flame:focus .items button:visible").evaluate_all(script))


def test_a_slow_steps_links_lead_to_that_step_and_back(browser, drifting):
    with opened(browser, drifting) as page:
        follow(page, "slow_step", "timeline")
        assert open_step(page) == "Timeline of step 940"
        assert re.search(r"9\d\d ms: Outside any span, mostly in upload \(a.py:19\)", page.inner_text("#step output"))
        assert page.locator("#step .gap", has_text="upload").bounding_box()["width"] > 900
        assert all(is_in_view(page.locator(f"#step {part}")) for part in ("h2", "select", ".legend", ".items"))
        page.go_back()
        page.wait_for_function("scrollY === 0")

        follow(page, "slow_step", "flame graph")
        assert page.inner_text(".flame:focus h2") == "Flame graph of step 940"
        assert shown_boxes(page)["upload (a.py:19)"] == pytest.approx(99, abs=1)

        follow(page, "drift", "timeline")
        page.go_back()
        page.wait_for_function("scrollY === 0 && document.activeElement.matches('.links a')")
        page.go_forward()
        assert int(open_step(page).split()[-1]) > 1350
        assert "steps like this have most samples in summarise" in page.inner_text("#step output")


def test_a_click_on_the_spike_or_on_the_tallest_column_opens_the_slow_step(browser, drifting):
    with opened(browser, drifting) as page:
        spike = place_in(page.locator("#plot-pace .u-over"), share_of_the_time_at(STALL), 0.1)
        page.mouse.move(*spike)
        assert re.fullmatch(r"Step 940 +took 9\d\d ms *", page.inner_text("#plot-pace output"))
        page.mouse.click(*spike)
        assert open_step(page) == "Timeline of step 940"

        page.mouse.click(*place_in(page.locator("#plot-memory .u-over"), share_of_the_time_at(300), 0.5))
        assert int(open_step(page).split()[-1]) == pytest.approx(300, abs=5)

        page.click("#columns .spike")
        assert open_step(page) == "Timeline of step 940"


def test_the_spike_flattens_neither_chart(browser, drifting):
    with opened(browser, drifting) as page:
        early, late = page.evaluate(browsing.LINE_HEIGHTS, [share_of_the_time_at(30), share_of_the_time_at(1490)])
        assert (late > 0.7, late / early) == (True, pytest.approx(15.9 / 6.2, rel=0.1))
        script = "columns => columns.map(one => [...one.children].reduce((sum, part) => sum + part.offsetHeight, 0))"
        heights = page.locator("#columns .items button").evaluate_all(script)
        assert (heights[-1] > 120, heights[-1] / heights[0]) == (True, pytest.approx(16 / 6, rel=0.1))


def test_ticks_stay_distinct_however_far_it_is_zoomed_and_the_plots_follow_the_window(browser, drifting):
    with opened(browser, drifting) as page:
        area = page.locator("#plot-pace .u-over")
        for _ in range(3):
            before = ticks_of(page)
            page.mouse.move(*place_in(area, 0.8, 0.5))
            page.mouse.down()
            page.mouse.move(*place_in(area, 0.9, 0.5), steps=4)
            page.mouse.up()
            pace_times, _, memory_times, sizes = axes = ticks_of(page)
            assert all(len(set(labels)) == len(labels) > 1 for labels in axes)
            assert pace_times == memory_times != before[0]
            assert sizes[-1] == "1 GiB"
        assert "#" not in page.url  # A drag opens no step.
        page.set_viewport_size({"width": 400, "height": 800})
        page.wait_for_function("document.querySelector('.plot canvas').clientWidth === 368")


def test_a_search_zooms_out_to_a_match(browser, drifting):
    with opened(browser, drifting) as page:
        page.select_option("#flame-0 select", label="reward judge")
        assert not page.locator("#flame-0 .items button", has_text="upload").is_visible()
        page.fill("#flame-0 input", "UPLOAD")
        assert page.locator("#flame-0 .found:visible").all_inner_texts() == ["upload (a.py:19)"]
        share = float(page.inner_text("#flame-0 .tools output").partition("%")[0])
        assert share == pytest.approx(100 * 0.9 / (0.9 + STEPS * 0.011), abs=0.2)


def test_the_keyboard_alone_reads_every_view(browser, drifting):
    def tab_to(selector):
        for _ in range(60):
            page.keyboard.press("Tab")
            if page.evaluate("selector => document.activeElement.matches(selector)", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    def press(*keys):
        for key in keys:
            page.keyboard.press(key)
        settle(page)

    with opened(browser, drifting) as page:
        tab_to("#plot-pace .plot")
        whole = ticks_of(page)
        press("End", "ArrowLeft", "+")
        assert re.match(r"Step 1499 +took 1(6|5.9) ms", page.inner_text("#plot-pace output"))
        assert ticks_of(page)[0] != whole[0]
        tab_to("#columns .items button")
        press("ArrowRight")
        assert page.inner_text("#columns output").startswith("Steps 11 to 20, 6.1 ms each: reward 2.0 ms, forward 2.0")
        press("Enter")
        assert 11 <= int(open_step(page).split()[-1]) <= 20
        tab_to("#step .items button")
        press("Home")
        assert re.fullmatch(r"rank 0, [\d.]+ ms: forward", page.inner_text("#step output"))
        tab_to("#flame-0 .items button")
        press("ArrowRight", "ArrowRight", "Enter")
        assert page.inner_text("#flame-0 .reader output").startswith("ask (a.py:29): 2.0 ms")
        assert page.locator("#flame-0 .items button:visible").count() == 4


def test_a_finger_alone_reads_every_view(browser, drifting):
    with opened(browser, drifting, PHONE) as page:
        page.touchscreen.tap(*place_in(page.locator("#plot-pace .u-over"), share_of_the_time_at(STALL), 0.1))
        assert open_step(page) == "Timeline of step 940"
        assert is_in_view(page.locator("#step h2"))
        page.get_by_label("Previous bar").tap()  # That one is a pixel wide.
        assert re.fullmatch(r"rank 0, [\d.]+ ms: forward", page.inner_text("#step output"))
        page.get_by_role("button", name="Later").tap()
        assert open_step(page) == "Timeline of step 941"

        whole = ticks_of(page)
        page.get_by_role("button", name="Zoom in").tap()
        page.get_by_label("Next step").tap()
        assert ticks_of(page)[0] != whole[0]
        assert page.inner_text("#plot-pace output").startswith("Step 941")
        page.get_by_label("Next column").tap()
        assert page.inner_text("#columns output").startswith("Steps 11 to 20")
        page.touchscreen.tap(*place_in(page.locator("#columns .spike"), 3, 0.05))
        assert open_step(page) == "Timeline of step 940"
        page.locator("#flame-0 .items button", has_text="summarise").tap()
        assert page.inner_text("#flame-0 .reader output").startswith("summarise (a.py:15): 7.0 ms")


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("name", ["trainers/demo", "roles/verl"])
def test_a_real_run_fits_a_phone_and_is_legible(browser, tmp_path, name, scheme):
    group, run = name.split("/")
    archives.unpack(group, tmp_path)
    with opened(browser, page_of(tmp_path / "otel-train-runs" / run, tmp_path), PHONE, color_scheme=scheme) as page:
        assert page.evaluate("[innerWidth, document.documentElement.scrollWidth]") == [390, 390]
        assert page.evaluate(browsing.HARD_TO_READ) == []
        for link in page.locator(".finding a").all():
            link.tap()
            settle(page)
            assert is_in_view(page.locator("section:focus > :first-child"))


def test_a_resumed_job_has_a_gap_and_says_where_the_first_launchs_steps_are(browser, tmp_path):
    archives.unpack("whole_jobs", tmp_path)
    with opened(browser, page_of(tmp_path / "otel-train-runs/resumed", tmp_path)) as page:
        heights = page.evaluate(browsing.LINE_HEIGHTS, [0.03, 0.3, 0.93])
        assert [height is not None for height in heights] == [True, False, True]
        page.mouse.click(*place_in(page.locator("#plot-pace .u-over"), 0.005, 0.5))
        assert open_step(page) == "Step 1"
        assert "no detail here, as it is of run killed" in page.inner_text("#step .remarks")


def test_a_step_without_detail_says_so_and_leads_to_one_with(browser, traced, tmp_path, monkeypatch):
    detail_in(monkeypatch, 10)
    traced.start()
    for _ in range(30):
        with otel_train.step(), otel_train.span("forward"):
            clock.sleep(0.01)
    traced()
    with opened(browser, page_of(traced.folder, tmp_path)) as page:
        page.mouse.click(*place_in(page.locator("#plot-pace .u-over"), 14.5 / 30, 0.5))
        assert open_step(page) == "Step 15"
        assert "It took 10 ms. It has no detail" in page.inner_text("#step .remarks")
        page.get_by_role("button", name="Later").click()
        assert open_step(page) == "Timeline of step 21"


def test_names_stay_text_and_a_straggler_is_set_against_its_peers(browser, tmp_path):
    def attributes(step, rank):
        function = "judge (/a.py:3);fetch (:9)"
        stacks = f"reward {NAME};own;time.sleep;{function} 300" if rank else f"reward {NAME};own;;{NAME} (/a.py:5) 10"
        memory = {"train.stacks": stacks, "train.memory.host_bytes": 10**9}
        return {"rank": memory, f"reward {NAME}": {"train.reward.mean": step / 40}}

    phases = records.plus(lambda step, rank: {f"reward {NAME}": 0.3 if rank else 0.01, "eval": step == 20})
    source = records.write(tmp_path / "run.jsonl", phases, steps=40, run_id=NAME, attributes=attributes)
    with opened(browser, page_of(source, tmp_path, "--step", "33")) as page:
        assert (page.title(), page.locator("img").count()) == (f"otel-train: {NAME}", 0)
        assert "`" not in page.inner_text("#findings")
        assert page.locator(".finding code").all_inner_texts()[:3] == [NAME, "fetch", "time.sleep"]
        assert (open_step(page), page.locator("#step .lane").count()) == ("Timeline of step 33", 2)
        assert f"reward {NAME}" in page.locator("#step .items button").all_text_contents()
        assert page.locator("#course h3").all_inner_texts() == ["Step time", "Memory, on the fullest rank", "Reward"]

        follow(page, "straggler", "flame graph")
        widths = {"step": 100, f"reward {NAME}": 100, "judge (a.py:3)": 97, "fetch (a.py:9)": 97, "time.sleep": 97}
        assert shown_boxes(page) == pytest.approx(widths | {f"{NAME} (a.py:5)": 3}, abs=1)
        follow(page, "straggler", "against its peers")
        page.locator(".flame:focus .items button", has_text="fetch").hover()
        assert re.search(r"(29|30)\d ms more than its peers", page.inner_text(".flame:focus .reader output"))
        follow(page, "straggler", "timeline")
        assert re.match(r"rank 1, \d+ ms: reward", page.inner_text("#step output"))
        follow(page, "straggler", "ranks")
        assert is_in_view(page.locator("#ranks-0 h2"))
