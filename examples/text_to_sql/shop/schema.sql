CREATE TABLE customers (name TEXT, city TEXT, age INTEGER);
CREATE TABLE products (name TEXT, colour TEXT, price INTEGER);
