INSERT INTO customers VALUES
    ('Mia', 'Oslo', 34), ('Tom', 'Lima', 51), ('Anna', 'Oslo', 28), ('Ben', 'Rome', 45), ('Eva', 'Lima', 39),
    ('Sam', 'Oslo', 62), ('Lily', 'Cairo', 23), ('Max', 'Rome', 57), ('Jack', 'Oslo', 19), ('Emma', 'Lima', 48);
INSERT INTO products VALUES
    ('mug', 'red', 7), ('lamp', 'white', 40), ('chair', 'red', 85), ('desk', 'black', 210), ('pen', 'blue', 2),
    ('rug', 'red', 120), ('clock', 'white', 33), ('bowl', 'blue', 9), ('vase', 'red', 26), ('fan', 'white', 54);
