"""A whole model on a cluster: which TP × SP, whether it fits, and where a step's time goes. It needs no torch.

`cluster` turns traffic into bytes on each link and into time, `step` prices one layout, and `answer` compares them.
`layer` answers the smaller question, of one attention layer.
"""
