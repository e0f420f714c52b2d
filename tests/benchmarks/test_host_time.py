from benchmarks.host_time.__main__ import main


def test_it_counts_the_launches_and_waits_of_a_step(capsys):
    main(["--loads", "streamed, 64", "--rounds", "1"])
    load, _, milliseconds, *_, launches, waits = (cell.strip() for cell in capsys.readouterr().out.split("|")[-9:-1])
    assert (load, launches, waits) == ("streamed, 64", "3", "1") and float(milliseconds) > 0
