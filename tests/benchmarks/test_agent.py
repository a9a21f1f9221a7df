import ast
from itertools import pairwise

from outrider.benchmarks.agent import agent_turns


def test_each_agents_turn_extends_its_last_and_no_file_comes_twice():
    prompts = agent_turns(None, num_agents=3)
    for agent in range(3):
        for before, after in pairwise(prompt.messages for prompt in prompts[agent::3]):
            assert after[:-2] == before
    files = [prompt.messages[-1]["content"] for prompt in prompts if "```" in prompt.messages[-1]["content"]]
    assert len(set(files)) == 18
    written = prompts[-1].messages[-4]["content"]
    assert written.startswith("write_file") and "the_" in ast.unparse(ast.parse(written.split("```")[1][7:]))
