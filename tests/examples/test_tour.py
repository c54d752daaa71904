from tests.examples.helpers import output_of


def test_the_tour_explains_itself_and_leaves_the_pump_as_it_was(tmp_path):
    story, table = output_of("tour.py", page := tmp_path / "tour.html").split("This is what ran")
    assert story.startswith("A processor runs jobs one at a time")
    assert story.strip().split("\n\n")[1].splitlines() == [
        "Job 'check' starts",
        "  the pump's speed is 950",
        "Job 'speed up' starts",
        "  setting the speed to 1400",
        "  waiting for the pump to get there, which it never will...",
        "  rolling back: setting the speed to 950 again",
        "  as expected, command 'speed up' passed its watchdog of 2 s in "
        "speed up > step 2 (try) > step 2 (wait_for_pump)",
        "Job 'check again' starts",
        "  the pump's speed is 950",
    ]
    assert "restore_speed [rollback]" in table
    assert "restore_speed" in page.read_text(encoding="utf-8")
