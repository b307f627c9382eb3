"""Learning an EAGLE3 draft head from a model's own answers.

`prompts` reads the file, `answers` has the engine reply, `batches` pads the replies, `teacher`
says what the model saw and would say in them, `trainer` fits the `head` to that, and `folder`
stores it. Apart from those, `channels` calibrates double sparsity.
Nothing here is imported when serving.
"""
