lr: 0.01
n_params: 12240
width: 16
