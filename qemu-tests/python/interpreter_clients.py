"""Runs code in a sandbox with both vendors' unmodified clients."""

import base64
import os

import pandastack
import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox
from pandastack.exceptions import SandboxTimeout

for name in ["PANDASTACK_API", "E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"]:
    assert os.environ[name].startswith("http://127.0.0.1:")
CHART = "import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nplt.show()"


def is_png(text):
    return base64.b64decode(text).startswith(b"\x89PNG\r\n")


def e2b(sandbox):
    def value(code, **options):
        execution = sandbox.run_code(code, **options)
        assert execution.error is None, execution.error
        return execution.text

    assert sandbox.run_code("x = 41").execution_count > 0
    assert value("x + 1") == "42"
    [chart] = sandbox.run_code(CHART).results
    assert is_png(chart.png) and not chart.is_main_result
    assert [y for _, y in chart.chart.elements[0].points] == [1, 4, 9]
    [saved] = sandbox.run_code("from PIL import Image\nImage.new('RGB', (2, 2)).save('a.png')").results
    assert is_png(saved.png)
    assert value("const n = await 41; n + 1", language="js") == "42"
    [table] = sandbox.run_code("import pandas\npandas.DataFrame({'n': [1, None]})").results
    assert table.data == {"n": [1, None]} and "<table" in table.html
    assert sandbox.run_code("{'a': [1]}").results[0].json == {"a": [1]}

    logs = sandbox.run_code("import os\nprint('€' * 50000)\nos.system('id -un >&2; pwd >&2')").logs
    assert ("".join(logs.stdout), "".join(logs.stderr)) == ("€" * 50000 + "\n", "user\n/home/user\n")
    error = sandbox.run_code("def half(n):\n    return n / 0\nhalf(1)").error
    assert (error.name, error.value) == ("ZeroDivisionError", "division by zero")
    assert "return n / 0" in error.traceback and "\x1b" not in error.traceback
    assert sandbox.run_code("def").error.name == "SyntaxError"
    assert sandbox.run_code("'x' * (9 << 20)").error.name == "OutputTooLarge"
    assert value("import pickle\npickle.loads(pickle.dumps(half)) is half") == "True"
    assert value("os.environ['WORD']", envs={"WORD": "lent"}) == "lent"
    assert value("os.environ['WORD']") == "own"

    with pytest.raises(TimeoutException):
        sandbox.run_code("import time\ntime.sleep(3000)", timeout=1)
    assert value("x") == "41"

    context = sandbox.create_code_context(cwd="/tmp")
    assert [one.id for one in sandbox.list_code_contexts()] == ["default", "javascript", context.id]
    assert value("import os\ny = 1\nos.getcwd(), 'x' in dir()", context=context) == "('/tmp', False)"
    sandbox.restart_code_context(context)
    assert sandbox.run_code("y", context=context).error.name == "NameError"
    error = sandbox.run_code("import os\nos.abort()", context=context).error
    assert error.name == "KernelDied" and "signal 6" in error.value
    assert value("import os\nos.environ['WORD']", context=context) == "own"
    sandbox.remove_code_context(context)
    with pytest.raises(NotFoundException, match=context.id):
        sandbox.run_code("1", context=context)

    assert sandbox.run_code("cd /etc; export N=7; exit 3", language="bash").error.value == "3"
    assert sandbox.run_code("echo $PWD $N $WORD", language="bash").logs.stdout == ["/etc 7 own\n"]
    with pytest.raises(SandboxException, match="'java' is not supported"):
        sandbox.run_code("1", language="java")
    with pytest.raises(SandboxException, match="'/absent' is not a directory"):
        sandbox.create_code_context(cwd="/absent")
    with pytest.raises(SandboxException, match="the limit is 1048576"):
        sandbox.run_code("#" * (1 << 20) + "#")


def panda(sandbox):
    with sandbox.create_code_context() as context:
        assert context.run_code("x = 41; print('set')").logs == {"stdout": "set\n", "stderr": ""}
        assert is_png(context.run_code(CHART).png)
        with pytest.raises(SandboxTimeout):
            context.run_code("import time\ntime.sleep(3000)", timeout_seconds=1)
        assert context.run_code("[x + 1]").results[0].json == [42]
        failed = context.run_code("raise ValueError('no good')")
        assert failed.exit_code == 1 and "ValueError: no good" in failed.error
    with pytest.raises(pandastack.exceptions.NotFoundError):
        context.run_code("x")


with Sandbox.create(envs={"WORD": "own"}, timeout=3000) as made:
    e2b(made)
created = pandastack.Sandbox.create()
assert created.template == "code-interpreter"
panda(created)
created.kill()
