"""`gangd up` and `gangd demo`, on the embedded broker."""

import signal
import socket
import subprocess
from contextlib import suppress

import psutil

from tests.agent.clusters import Up, is_alive, until_exists, written
from tests.support.processes import environment, gangd, program, wait_until


def marked(mark):
    """Helpers inherit the environment, so it finds them even after their parent has gone."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(mark):
                found.append(process)
    return found


def test_the_demo_runs_real_processes_and_leaves_nothing_behind(folder):
    shown = gangd("demo", env={"TMPDIR": folder}).stdout
    assert "job.bound" in shown
    assert "tasks in gang unschedulable" in shown
    assert "[3] rank 3 of 4 on n" in shown
    wait_until(lambda: not marked(folder), "the helpers' end")
    assert not list(folder.iterdir())


def test_ctrl_c_stops_everything_and_tasks_run_again_at_the_next_start(services, scratch):
    up = Up(services, "--resources=gpu=0", env={"TMPDIR": scratch})
    up.submit("paused", f"echo $$ >>{scratch}/starts; {until_exists(scratch / 'go')}")
    pid, before = int(*written(scratch / "starts")), up.broker
    assert len(marked(scratch)) >= 3
    up.service.process.send_signal(signal.SIGINT)
    assert up.service.process.wait(60) == 0
    assert not is_alive(pid)
    wait_until(lambda: not marked(scratch), "the helpers' end")
    (scratch / "go").touch()
    up.start_again()
    job = up.ended("paused")
    assert (job.phase, job.retries, len(written(scratch / "starts"))) == ("Completed", 0, 2)
    assert up.broker.password == before.password


def test_a_task_outlives_the_killing_of_each_helper_and_of_up_itself(services, scratch):
    up = Up(services, "--resources=gpu=0", env={"TMPDIR": scratch})
    up.submit("hardy", f"echo $$ >>{scratch}/starts; {until_exists(scratch / 'go')}; exit 42")
    written(scratch / "starts")
    for word in ("gangd.mqtt.embedded", "agent"):
        up.child(word).kill()
    up.submit("meanwhile", "true")
    assert up.ended("meanwhile").phase == "Completed"
    up.service.kill()
    wait_until(lambda: not marked(scratch), "the helpers' end")
    up.start_again()
    (scratch / "go").touch()
    assert up.ended("hardy").exit_code == 42
    assert len(written(scratch / "starts")) == 1


def test_mosquittos_clients_get_in_with_the_option_files_and_not_without(up):
    command = [program("mosquitto_sub"), "-t", "gangd/status", "-C", "1", "-W", "30"]
    status = subprocess.check_output(command, env=environment(XDG_CONFIG_HOME=up.data))
    assert b'"online":true' in status
    stranger = [*command, "-h", "127.0.0.1", "-p", str(up.broker.addresses[0].port)]
    done = subprocess.run(stranger, env=environment(), capture_output=True, check=False)
    assert done.returncode
    assert not done.stdout


def test_a_subscriber_hears_only_what_it_subscribed_to(up):
    up.submit("retained", "true")
    up.ended("retained")
    command = [
        program("mosquitto_sub"),
        "-t",
        "gangd/out/condition/retained",
        "-C",
        "1",
        "-F",
        "%t",
    ]
    heard = subprocess.check_output(command, env=environment(XDG_CONFIG_HOME=up.data), timeout=30)
    assert heard == b"gangd/out/condition/retained\n"


def test_the_password_is_in_no_process_list_and_no_log(up):
    top = psutil.Process(up.service.process.pid)
    listed = [word for each in (top, *top.children()) for word in each.cmdline()]
    assert "gangd.mqtt.embedded" in listed
    assert up.broker.password not in " ".join(listed) + up.service.output


def test_a_folder_or_a_port_that_is_taken_is_refused(up, folder):
    assert "in use by another" in gangd("up", "--data", up.data, check=False).stderr
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = gangd("up", "--data", folder / "data", "--port", port, check=False)
    assert f"port {port} is in use" in done.stderr


def test_bad_resources_end_it_with_the_cause(folder):
    done = gangd("up", "--data", folder / "data", "--resources=gpu=1.5", check=False)
    assert done.returncode == 1
    assert "resources.gpu: '1.5' is not a whole number" in done.stderr
    assert "Traceback" not in done.stderr
