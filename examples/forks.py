"""Ask several questions about one text, side by side. The text is computed once.

headrace serve HuggingFaceTB/SmolLM2-135M-Instruct
python examples/forks.py http://localhost:30000
"""

import sys

import headrace

REVIEW = "The soup was wonderful, but we waited an hour and the waiter was rude."
TOPICS = ["food", "service"]


@headrace.function
def judge(s, review):
    s += f"A review of a restaurant: {review}\n"
    forks = s.fork(len(TOPICS))
    for fork, topic in zip(forks, TOPICS, strict=True):
        fork += f"In short, the {topic} was " + headrace.select("verdict", ["good", "bad"])
    forks.join()


state = judge.run(review=REVIEW, backend=headrace.RuntimeEndpoint(sys.argv[1]))
for topic, verdict in zip(TOPICS, state["verdict"], strict=True):
    print(f"{topic}: {verdict}")
